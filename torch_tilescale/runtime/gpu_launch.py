"""Launches a bound kernel on a GPU, with as little work for each call as possible."""

import ctypes
import dataclasses
import struct
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cuda

from torch_tilescale.runtime import driver
from torch_tilescale.runtime.binding import Argument, Fixed, Mapped, MappedScratch, Passed

# Over all kernels. One is about a kilobyte.
MAX_REMEMBERED = 16384

_WORD = struct.Struct("<Q")  # A narrower argument is read from the word's first bytes.
_MAP_ALIGNMENT = 128

_get_context = cuda.cuCtxGetCurrent
_launch_kernel = cuda.cuLaunchKernelEx
_tables_in_use: list[dict[Any, Any]] = []


class GpuLaunch:
    """One kernel with one set of layouts.

    A launch configuration or an argument block is never changed once it is made, so threads share
    them with no lock. The driver copies both during the launch, under stream capture too.
    """

    def __init__(
        self,
        function: driver.Function,
        blocks: int,
        args: tuple[Argument, ...],
        current_stream: Callable[[int], int],
    ) -> None:
        self._function = function
        self._handle = function.handle
        self._context = function.gpu.context
        self._index = function.gpu.index
        self._blocks = blocks
        self._current_stream = current_stream
        self._packer = _Packer(function.gpu, args)
        self._configs: dict[int, Any] = {}
        self._packed: dict[tuple[int, ...], tuple[int, object]] = {}

    def run(self, words: tuple[int, ...]) -> None:
        if _get_context()[1] != self._context:  # Another GPU's, or none in a new thread.
            with self._function.gpu.current():
                return self.run(words)
        stream = self._current_stream(self._index)
        config = self._configs.get(stream)
        if config is None:
            config = _remember(self._configs, stream, self._configure(stream))
        packed = self._packed.get(words)
        if packed is None:
            packed = _remember(self._packed, words, self._packer.pack(words))
        (status,) = _launch_kernel(config, self._handle, packed[0], 0)
        if status:
            raise driver.failure(f"Launching {self._function.name}", status)
        return None

    def _configure(self, stream: int) -> Any:
        function = self._function
        return driver.launch_config(
            self._blocks, function.threads, function.cluster, function.shared_bytes, stream
        )


class _Packer:
    """Lays out a kernel's arguments in host memory: their values, then a pointer to each."""

    def __init__(self, gpu: driver.Gpu, args: tuple[Argument, ...]) -> None:
        self._gpu = gpu
        self._args = args
        self._offsets = [0] * len(args)
        end = 0
        for slot in sorted(range(len(args)), key=lambda slot: -_size(args[slot])):  # Maps first.
            self._offsets[slot] = end
            end += _size(args[slot])
        placed = list(zip(self._offsets, args, strict=True))
        self._maps = [(at, arg.index) for at, arg in placed if isinstance(arg, Mapped)]
        self._words = [(at, arg.index) for at, arg in placed if isinstance(arg, Passed)]
        self._values_bytes = end
        self._pointers = struct.Struct(f"<{len(args)}Q")
        self._template: bytes | None = None

    def pack(self, words: tuple[int, ...]) -> tuple[int, object]:
        """The address to pass as kernelParams, and the object that keeps its memory alive."""
        if self._template is None:
            self._template = self._encode(words)
        memory = bytearray(_MAP_ALIGNMENT + self._values_bytes + self._pointers.size)
        origin = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        start = -origin % _MAP_ALIGNMENT
        base, end = origin + start, start + self._values_bytes

        memory[start:end] = self._template
        self._pointers.pack_into(memory, end, *[base + offset for offset in self._offsets])
        for offset, index in self._words:
            _WORD.pack_into(memory, start + offset, words[index])
        for offset, index in self._maps:
            view = cuda.CUtensorMap(_ptr=base + offset)
            (status,) = cuda.cuTensorMapReplaceAddress(view, words[index])
            if status:
                raise driver.failure("cuTensorMapReplaceAddress", status)
        return origin + end, memory

    def _encode(self, words: tuple[int, ...]) -> bytes:
        values = bytearray(self._values_bytes)
        for offset, arg in zip(self._offsets, self._args, strict=True):
            if isinstance(arg, Fixed):
                _WORD.pack_into(values, offset, arg.bits)
            elif not isinstance(arg, Passed):
                if isinstance(arg, Mapped):
                    address = words[arg.index]
                else:
                    address = driver.scratch_address(self._gpu) + arg.offset
                encoded = driver.encode(dataclasses.replace(arg.template, address=address))
                values[offset : offset + len(encoded)] = encoded
        return bytes(values)


def _size(arg: Argument) -> int:
    return driver.TENSOR_MAP_BYTES if isinstance(arg, (Mapped, MappedScratch)) else _WORD.size


def _remember(table: dict[Any, Any], key: object, value: Any) -> Any:
    if len(_tables_in_use) >= MAX_REMEMBERED:
        full = _tables_in_use[:]
        del _tables_in_use[: len(full)]
        for other in full:
            other.clear()
    table[key] = value
    _tables_in_use.append(table)
    return value
