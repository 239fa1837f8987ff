"""The structures of csrc/host/core/launch.h."""

import ctypes
import enum
from collections.abc import Sequence
from typing import Self

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.runtime.tensor_map import MAX_RANK, TensorMap

_TENSOR_MAP_TAG = 0x70616D74


class Outcome(enum.IntEnum):
    FINISHED = 0
    FAULT = 1
    DEADLOCK = 2


class Span(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("begin", ctypes.c_uint64),
        ("end", ctypes.c_uint64),
        ("writable", ctypes.c_bool),
    )


class Spans(ctypes.Structure):
    _fields_ = (("items", ctypes.POINTER(Span)), ("count", ctypes.c_int))

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        return cls((Span * len(spans))(*spans), len(spans))


class EncodedMap(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * MAX_RANK),
        ("stride_bytes", ctypes.c_int64 * MAX_RANK),
        ("box", ctypes.c_int * MAX_RANK),
        ("rank", ctypes.c_int),
        ("element_bytes", ctypes.c_int),
        ("swizzle_bytes", ctypes.c_int),
        ("tag", ctypes.c_uint),
        ("writable", ctypes.c_bool),
        ("to_tf32", ctypes.c_bool),
    )

    @classmethod
    def of(cls, tensor_map: TensorMap, writable: bool) -> Self:
        width = BYTES[tensor_map.dtype]
        return cls(
            address=tensor_map.address,
            shape=tuple(reversed(tensor_map.shape)),
            stride_bytes=tuple(stride * width for stride in reversed(tensor_map.strides)),
            box=tuple(reversed(tensor_map.box)),
            rank=len(tensor_map.shape),
            element_bytes=width,
            swizzle_bytes=tensor_map.swizzle_bytes,
            tag=_TENSOR_MAP_TAG,
            writable=writable,
            to_tf32=tensor_map.to_tf32,
        )


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_char_p)),
        ("blocks", ctypes.c_int),
        ("threads", ctypes.c_int),
        ("cluster_size", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("roles", Spans),
        ("shared", Spans),
        ("tensors", Spans),
        ("seed", ctypes.c_uint64),
        ("timeout_seconds", ctypes.c_double),
        ("next_block", ctypes.POINTER(ctypes.c_int)),
        ("dependent", ctypes.c_bool),
        ("allows_unwritten", ctypes.c_bool),
    )
