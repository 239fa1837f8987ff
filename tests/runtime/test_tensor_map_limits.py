import dataclasses

import pytest

from torch_tilescale.runtime.tensor_map import TensorMap

VALID = TensorMap(4096, "bfloat16", (3, 100, 70), (7200, 72, 1), (1, 256, 64), 128)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "complex64"}, "dtype is complex64"),
        ({"address": 4098}, "address is 0x1002"),
        ({"address": 0}, "address is 0x0"),
        ({"shape": (1,) * 6}, "1 to 5 dimensions"),
        ({"shape": (100, 70)}, "same rank"),
        ({"shape": (3, 0, 70)}, r"sizes from 1 to 2\*\*32"),
        ({"shape": (3, 2**32 + 1, 70)}, r"sizes from 1 to 2\*\*32"),
        ({"strides": (7200, 72, 2)}, "innermost stride of 1"),
        ({"strides": (7200, 70, 1)}, r"\[14400, 140\] bytes"),
        ({"strides": (0, 72, 1)}, "positive multiples of 16"),
        ({"strides": (2**39, 72, 1)}, r"below 2\*\*40"),
        ({"box": (1, 257, 64)}, "sizes from 1 to 256"),
        ({"box": (1, 8, 12)}, "rows are 24 bytes"),
        ({"swizzle_bytes": 64}, "the swizzle allows 64"),
        ({"swizzle_bytes": 16}, "swizzle is 16 bytes"),
    ],
)
def test_maps_beyond_a_limit_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(VALID, **change)
