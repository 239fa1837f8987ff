"""Compiles CUDA text to a cubin, and reads what ptxas says about it."""

import functools
import importlib.metadata
import logging
import re
from dataclasses import dataclass
from typing import Any

from torch_tilescale.runtime import cache
from torch_tilescale.runtime.errors import BuildError

_OPTIONS = ("--std=c++17", "--minimal", "--ptxas-options=--verbose")
_DISTRIBUTIONS = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "cuda-bindings")
# With setmaxnreg ignored, warps do not get the registers that the schedule counted on.
_FATAL_NOTICES = ("C7504", "C7508")
# A long epilogue often spills a few registers, at no cost that timings show.
_HARMLESS_SPILL_BYTES = 256

_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Cubin:
    """A compiled kernel, with the compiler's report."""

    binary: bytes
    log: str

    @property
    def registers(self) -> int:
        """Registers that a thread has on entry."""
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)), default=0)

    @property
    def spill_bytes(self) -> int:
        """Bytes of spill stores and spill loads, together."""
        return sum(map(int, re.findall(r"(\d+) bytes spill (?:stores|loads)", self.log)))

    @property
    def notices(self) -> tuple[str, ...]:
        """The C75xx lines, by which ptxas says that it serialized or changed something."""
        return tuple(
            line.strip() for line in self.log.splitlines() if re.search(r"\(C75\d\d", line)
        )


def cached_cubin(source: str, arch: str) -> Cubin:
    """`compile_cubin` through the disk cache. A hit does not load NVRTC."""

    def build() -> dict[str, bytes]:
        cubin = compile_cubin(source, arch)
        return {"kernel.cubin": cubin.binary, "ptxas.log": cubin.log.encode()}

    key = (source, arch, *_OPTIONS, *_installed_versions(), cache.csrc_hash())
    entry = cache.cached("cubin", key, build)
    return Cubin(entry.read("kernel.cubin"), entry.read("ptxas.log").decode())


def compile_cubin(source: str, arch: str) -> Cubin:
    """Compile for an `arch` such as "sm_90a". Needs no GPU, and releases the GIL meanwhile."""
    cubin, _ = _run_nvrtc(source, arch)
    name = ", ".join(re.findall(r"entry function '(\w+)'", cubin.log))
    for notice in cubin.notices:
        if any(code in notice for code in _FATAL_NOTICES):
            raise BuildError(f"ptxas ignored the register budgets of {name}: {notice}")
        _log.warning("Kernel %s may be slow: %s", name, notice)
    if cubin.spill_bytes > _HARMLESS_SPILL_BYTES:
        _log.warning("Kernel %s may be slow: it spills %d bytes.", name, cubin.spill_bytes)
    return cubin


def compile_ptx(source: str, arch: str) -> str:
    return _run_nvrtc(source, arch)[1]


def version() -> str:
    return ".".join(map(str, _load_nvrtc()[1]))


def _run_nvrtc(source: str, arch: str) -> tuple[Cubin, str]:
    nvrtc, release = _load_nvrtc()
    options = [*_OPTIONS, f"--gpu-architecture={arch}", f"--include-path={cache.CSRC_FOLDER}"]
    if release >= (12, 9):
        options.append("--no-cache")  # A hit in NVRTC's own cache skips ptxas, and so its report.
    if "\n#line " in source:
        options.append("--generate-line-info")

    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        report = bytearray(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, report))
        log = report.rstrip(b"\0").decode(errors="replace")
        if status:
            raise BuildError(f"NVRTC could not compile for {arch} ({status.name}):\n{log}")
        binary = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        if not binary:
            raise BuildError(f"NVRTC makes no cubin for {arch}; name a real GPU, such as sm_90a.")
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        ptx = bytearray(*_checked(nvrtc.nvrtcGetPTXSize(program)))
        _checked(nvrtc.nvrtcGetPTX(program, ptx))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Cubin(bytes(binary), log), ptx.rstrip(b"\0").decode()


def _load_nvrtc() -> tuple[Any, tuple[int, ...]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()  # The first call loads the library.
    except (ImportError, OSError, RuntimeError) as error:
        raise BuildError(
            "TileScale needs NVRTC to build GPU kernels: "
            "pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"
        ) from error
    return nvrtc, (major, minor)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise BuildError(f"NVRTC failed with {result[0].name}.")
    return result[1:]


@functools.cache
def _installed_versions() -> tuple[str, ...]:
    """Stands for NVRTC's version in a key, since asking the library would load it."""
    return tuple(
        f"{name}=={found.version}"
        for name in _DISTRIBUTIONS
        for found in importlib.metadata.distributions(name=name)
    )
