"""Logs why a kernel with peers stopped. It leaves that in host memory, which outlives the GPU's
context. `csrc/give_up.cuh` is the other end."""

import atexit
import ctypes
import functools
import logging
import mmap
import threading
import time

from cuda.bindings import driver as cuda

from torch_tilescale.runtime.driver import Function, call

_POLL_SECONDS = 0.1

_log = logging.getLogger(__name__)
# Never freed, as the kernels are never unloaded.
_pages: list[tuple[Function, mmap.mmap]] = []


@functools.cache
def attach(function: Function) -> None:
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    with function.gpu.loading():
        call(cuda.cuMemHostRegister, address, len(page), cuda.CU_MEMHOSTREGISTER_DEVICEMAP)
        _pages.append((function, page))
        pointer = ctypes.c_uint64(int(call(cuda.cuMemHostGetDevicePointer, address, 0)))
        variable = call(cuda.cuModuleGetGlobal, function.module, b"ts_mailbox")
        # The caller's stream may be capturing, or waiting for a peer.
        stream = call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        size = ctypes.sizeof(pointer)
        call(cuda.cuMemcpyHtoDAsync, variable, ctypes.addressof(pointer), size, stream)
        call(cuda.cuStreamSynchronize, stream)
        call(cuda.cuStreamDestroy, stream)
    _start_watching()


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="tilescale-mailboxes", daemon=True).start()
    atexit.register(_collect)


def _watch() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        _collect()


def _collect() -> None:
    for function, page in _pages:
        if page[0]:
            page[0] = 0
            reason = page[1 : page.find(b"\0", 1)].decode(errors="replace")
            _log.error(
                "TileScale stops %s on cuda:%d: %s. CUDA will report an illegal memory access.",
                function.name,
                function.gpu.index,
                reason.rstrip("."),
            )
