"""Numbers as the bits that a kernel receives."""

import numbers
import struct

from torch_tilescale.lowering.dtypes import BYTES, is_float
from torch_tilescale.runtime.errors import ArgumentError

_FLOAT_FORMATS = {"float16": "<e", "float32": "<f", "float64": "<d"}


def to_bits(what: str, value: object, dtype: str) -> int:
    """`value` as a `dtype`, read as an unsigned integer. `what` names it in an error."""
    if is_float(dtype):
        if not isinstance(value, numbers.Real):
            raise ArgumentError(f"{what} is a {type(value).__name__}; it must be a number.")
        try:
            return _float_bits(float(value), dtype)
        except OverflowError:
            raise ArgumentError(f"{what} is {value}; it must fit in {dtype}.") from None
    if not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{what} is a {type(value).__name__}; it must be an integer.")
    values = _integer_range(dtype)
    if int(value) not in values:
        raise ArgumentError(
            f"{what} is {value}; it must fit in {dtype}, from {values[0]} to {values[-1]}."
        )
    return int(value) % (values.stop - values.start)


def from_bits(bits: int, dtype: str) -> int | float:
    if dtype == "bfloat16":
        return from_bits(bits << 16, "float32")
    data = bits.to_bytes(BYTES[dtype], "little")
    if is_float(dtype):
        return float(struct.unpack(_FLOAT_FORMATS[dtype], data)[0])
    return int.from_bytes(data, "little", signed=dtype.startswith("int"))


def _float_bits(value: float, dtype: str) -> int:
    if dtype == "bfloat16":
        wide = _float_bits(value, "float32")
        return (wide + 0x7FFF + (wide >> 16 & 1)) >> 16 if value == value else 0x7FC0
    return int.from_bytes(struct.pack(_FLOAT_FORMATS[dtype], value), "little")


def _integer_range(dtype: str) -> range:
    count = 2 if dtype == "bool" else 1 << 8 * BYTES[dtype]
    return range(-count // 2, count // 2) if dtype.startswith("int") else range(count)
