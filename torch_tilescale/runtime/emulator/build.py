"""Builds the emulator's core, once, and a small library for each kernel."""

import ctypes
import functools
import platform
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.lowering.locks import ProcessLock
from torch_tilescale.lowering.source_lines import for_emulator
from torch_tilescale.runtime import cache
from torch_tilescale.runtime.emulator import abi
from torch_tilescale.runtime.emulator.arguments import byte_size
from torch_tilescale.runtime.emulator.compiler import HostCompiler, find_compiler

_ENTRY = "ts_kernel_entry"
_LIBRARY = "library.so"
# Kernels depend on this name, so the loader gives them the core that is already in the process.
_CORE_SONAME = "libtilescale_emulator.so"

_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
)
_CORE_FLAGS = (*_FLAGS, "-O2", "-shared", f"-Wl,-soname,{_CORE_SONAME}")
_KERNEL_FLAGS = (
    *_FLAGS,
    "-O1",
    "-DTS_EMULATOR",
    "-fwrapv",
    "-fsigned-char",
    # These calls go to csrc/host/core/hooks.cpp; no sanitizer is linked.
    "-fsanitize=thread,integer-divide-by-zero",
    # Otherwise loops become memset and memcpy, which have no such calls.
    "-fno-builtin",
)
# Locals keep their own stack slots, so that none lands on the registers of a pending wgmma. A
# thread has 512 KiB of local memory on the GPU, and little more here.
_GCC_FLAGS = (
    "-fstack-reuse=none",
    "--param=tsan-instrument-func-entry-exit=0",
    "-Werror=frame-larger-than=524288",
)
_CLANG_FLAGS = (
    *("-Xclang", "-disable-lifetime-markers"),
    "-fno-sanitize-thread-func-entry-exit",
    "-fno-unroll-loops",
    "-Wframe-larger-than=524288",
    "-Werror=frame-larger-than",
)


@dataclass(frozen=True)
class Core:
    image: bytes
    run_cluster: Callable[..., int]


_core_lock = ProcessLock()
_core: Core | None = None


def load_core() -> Core:
    """The process's one core: its kernels all share the core's thread-local state."""
    global _core
    with _core_lock.held():
        if _core is None:
            compiler = find_compiler()
            key = _key(compiler, *_CORE_FLAGS)
            entry = cache.cached("emulator-core", key, functools.partial(_build_core, compiler))
            run = ctypes.CDLL(str(entry.path(_LIBRARY))).ts_run_cluster
            run.argtypes = (ctypes.POINTER(abi.Launch), ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
            _core = Core(entry.read(_LIBRARY), run)
        return _core


def load_kernel(spec: KernelSpec, core: Core) -> ctypes.c_void_p:
    """A function of no arguments that runs the kernel as the current emulated thread."""
    compiler = find_compiler()
    flags = (*_KERNEL_FLAGS, *(_CLANG_FLAGS if compiler.is_clang else _GCC_FLAGS))
    source = _with_entry(spec)

    def build() -> Mapping[str, bytes]:
        what = f"{spec.name} for the emulator"
        with tempfile.TemporaryDirectory(prefix="tilescale-") as name:
            folder = Path(name)
            (folder / "kernel.cpp").write_text(source, encoding="utf-8")
            (folder / "core.so").write_bytes(core.image)
            compiler.run(what, folder, *flags, f"-I{cache.CSRC_FOLDER}", "-c", "kernel.cpp")
            link = ("-shared", "-Wl,-z,defs", "kernel.o", "core.so", "-o", _LIBRARY)
            compiler.run(what, folder, *link)
            return {_LIBRARY: (folder / _LIBRARY).read_bytes()}

    entry = cache.cached("emulator-kernel", _key(compiler, *flags, source), build)
    return ctypes.cast(ctypes.CDLL(str(entry.path(_LIBRARY)))[_ENTRY], ctypes.c_void_p)


def _key(compiler: HostCompiler, *parts: str) -> list[str]:
    system = [platform.machine(), *platform.libc_ver()]
    return [cache.csrc_hash(), *system, *compiler.command, compiler.version, *parts]


def _build_core(compiler: HostCompiler) -> Mapping[str, bytes]:
    # One translation unit, so that the standard headers are read once.
    sources = sorted((cache.CSRC_FOLDER / "host" / "core").glob("*.cpp"))
    text = "".join(f'#include "host/core/{source.name}"\n' for source in sources)
    with tempfile.TemporaryDirectory(prefix="tilescale-") as name:
        folder = Path(name)
        (folder / "core.cpp").write_text(text, encoding="utf-8")
        arguments = (*_CORE_FLAGS, f"-I{cache.CSRC_FOLDER}", "core.cpp", "-o", _LIBRARY)
        compiler.run("the emulator's core", folder, *arguments)
        return {_LIBRARY: (folder / _LIBRARY).read_bytes()}


def _with_entry(spec: KernelSpec) -> str:
    arguments = ", ".join(
        f"ts::host::Argument<{index}, {byte_size(arg)}>()" for index, arg in enumerate(spec.args)
    )
    source = for_emulator(spec.source, spec.lines)
    return f'{source}\nextern "C" TS_EXPORT void {_ENTRY}() {{ {spec.name}({arguments}); }}\n'
