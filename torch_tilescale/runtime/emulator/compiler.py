"""Finds and runs the host's C++ compiler."""

import functools
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from torch_tilescale.runtime.emulator.errors import HostCompilerError

_USUAL_NAMES = ("g++", "clang++", "c++")
_HOW_TO_GET_ONE = "install g++ or clang++ (as with `apt install g++`), or set CXX to one."
_SHOWN_LINES = 30


@dataclass(frozen=True)
class HostCompiler:
    command: tuple[str, ...]
    version: str

    @property
    def is_clang(self) -> bool:
        return "clang" in self.version

    def run(self, what: str, folder: Path, *arguments: str) -> None:
        result = _capture(*self.command, *arguments, folder=folder)
        if result.returncode:
            output = "\n".join(result.stdout.splitlines()[:_SHOWN_LINES])
            raise HostCompilerError(f"{self.command[0]} could not build {what}:\n{output}")


def find_compiler() -> HostCompiler:
    """The command in CXX if that is set, else the first usual compiler on the PATH."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name in chosen[:1] or _USUAL_NAMES:
        if path := shutil.which(name):
            return _identify((os.path.abspath(path), *chosen[1:]))
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none was found"
    raise HostCompilerError(f"The emulator needs a C++ compiler, and {missing}: {_HOW_TO_GET_ONE}")


@functools.cache
def _identify(command: tuple[str, ...]) -> HostCompiler:
    result = _capture(*command, "--version")
    if result.returncode:
        raise HostCompilerError(f"`{shlex.join(command)} --version` failed: {_HOW_TO_GET_ONE}")
    return HostCompiler(command, result.stdout)


def _capture(*command: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
