"""Show what TileScale finds on this machine, and what to install or change."""

import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tabulate import tabulate

from torch_tilescale._torch_private import hooks
from torch_tilescale.backend import entry
from torch_tilescale.backend.policy import Policy
from torch_tilescale.lowering.errors import TileScaleError
from torch_tilescale.lowering.machine import H100
from torch_tilescale.runtime import cache, cache_space, nvrtc
from torch_tilescale.runtime.emulator.compiler import find_compiler

_PROBE = '#include "tilescale.cuh"\nextern "C" __global__ void probe() {}\n'
# In a process of its own, since a TVM that does not suit its FFI can crash.
_IMPORT_TVM = "import tvm, tvm.tirx; print(tvm.__version__)"


class _Finding(NamedTuple):
    """A `problem` is fatal if the part is `needed` on this machine."""

    part: str
    found: str
    problem: str | None = None
    needed: bool = True


def run() -> bool:
    """Whether kernels can run."""
    findings = list(_findings())
    rows = [(f.part, _verdict(f), " ".join(filter(None, (f.found, f.problem)))) for f in findings]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    return not any(finding.problem and finding.needed for finding in findings)


def _verdict(finding: _Finding) -> str:
    return "ok" if not finding.problem else "FAULT" if finding.needed else "note"


def _findings() -> Iterator[_Finding]:
    has_gpu = torch.cuda.is_available()
    yield _Finding("TileScale", f"{cache.PACKAGE_FOLDER}, on Python {platform.python_version()}")
    unfit = hooks.why_unfit()
    yield _Finding("torch", "" if unfit else torch.__version__, unfit)
    yield _entry_point()
    yield _tvm()
    yield from _gpus()
    yield _nvrtc()._replace(needed=has_gpu)
    yield _host_compiler()._replace(needed=not has_gpu)
    yield _cache()


def _entry_point() -> _Finding:
    if entry.is_installed():
        return _Finding("backend", f'torch finds "{entry.NAME}" with no import')
    problem = "It needs `import torch_tilescale` first, until the package is installed with pip."
    return _Finding("backend", "", problem, needed=False)


def _tvm() -> _Finding:
    done = subprocess.run([sys.executable, "-c", _IMPORT_TVM], capture_output=True, text=True)
    if not done.returncode:
        return _Finding("TVM", done.stdout.strip())
    reason = "".join(done.stderr.strip().splitlines()[-1:]) or f"status {done.returncode}"
    try:
        required = importlib.metadata.requires("torch-tilescale") or []
    except importlib.metadata.PackageNotFoundError:
        required = []
    pins = " ".join(each for each in required if each.startswith("apache-tvm")) or "."
    return _Finding("TVM", "", f"It cannot be imported ({reason}): pip install {pins}")


def _gpus() -> Iterator[_Finding]:
    if not torch.cuda.is_available():
        way_out = "check `nvidia-smi`" if torch.version.cuda else "install a CUDA build of torch"
        problem = f"There is none, so kernels run on the emulator. If there should be, {way_out}."
        yield _Finding("GPU", "", problem, needed=False)
        return
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        found = f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}."
        reason = Policy().why_not_on(torch.device("cuda", index))
        left = reason and f"The backend leaves it to Inductor: {reason}."
        yield _Finding(f"GPU {index}", found, left, needed=False)


def _nvrtc() -> _Finding:
    try:
        nvrtc.compile_cubin(_PROBE, H100.arch)
    except TileScaleError as error:
        return _Finding("NVRTC", "", str(error))
    return _Finding("NVRTC", f"{nvrtc.version()}, and it builds for {H100.arch}")


def _host_compiler() -> _Finding:
    try:
        return _Finding("C++ compiler", find_compiler().version.partition("\n")[0])
    except TileScaleError as error:
        return _Finding("C++ compiler", "", str(error))


def _cache() -> _Finding:
    try:
        found = f"{cache.cache_folder()}, up to {cache_space.limit_bytes() >> 20:,} MiB."
    except TileScaleError as error:
        return _Finding("cache", "", str(error))
    reason = cache.why_unusable()
    problem = reason and f"It keeps nothing ({reason}): set TILESCALE_CACHE_DIR to your own folder."
    return _Finding("cache", found, problem, needed=False)
