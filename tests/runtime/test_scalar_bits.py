import math

import pytest
import torch

from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.scalars import from_bits, to_bits


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats_round_as_in_torch(dtype):
    for value in [0.1, -0.0, 3, 1 + 2**-8, 1 + 3 * 2**-8, 1e-7, math.inf, math.nan]:
        expected = torch.tensor(value, dtype=getattr(torch, dtype)).item()
        assert repr(from_bits(to_bits("x", value, dtype), dtype)) == repr(expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_fill_their_range_and_no_more(dtype):
    limits = torch.iinfo(getattr(torch, dtype))
    for value in (limits.min, limits.max):
        assert from_bits(to_bits("x", value, dtype), dtype) == value
    for value in (limits.min - 1, limits.max + 1):
        with pytest.raises(ArgumentError, match=f"x is {value}; it must fit in {dtype}"):
            to_bits("x", value, dtype)


def test_a_float_too_large_for_its_type_is_refused():
    with pytest.raises(ArgumentError, match=r"x is 100000\.0; it must fit in float16"):
        to_bits("x", 1e5, "float16")
