import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_tilescale.lowering.layout.boxes import boxes_for
from torch_tilescale.lowering.layout.fragment import coalesced
from torch_tilescale.lowering.layout.products import accumulator, warpgroup_split
from torch_tilescale.lowering.layout.shared import SharedLayout


def assert_holds_each_element_once(layout):
    threads, registers = np.meshgrid(np.arange(layout.threads), np.arange(layout.registers))
    indices = [index + 0 * threads for index in layout.element(threads, registers)]
    assert (layout.register(indices) == registers).all()
    inside = np.all([i < size for i, size in zip(indices, layout.shape, strict=True)], axis=0)
    owners = inside & (layout.copy_number(threads) == 0)
    places = np.ravel_multi_index([index[owners] for index in indices], layout.shape)
    assert sorted(places) == list(range(math.prod(layout.shape)))


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.sampled_from([32, 96, 128, 384]),
    st.sampled_from([1, 4, 8]),
)
def test_coalesced_layouts_and_their_projections(shape, threads, vector):
    layout = coalesced(shape, threads, vector)
    for dims in [range(len(shape)), [0], [None, len(shape) - 1], range(len(shape))[::-1]]:
        assert_holds_each_element_once(layout.project(list(dims)))


def test_the_accumulator_is_wgmmas():
    layout = accumulator(64, 32, 1, 1)
    for warp, lane, i in itertools.product(range(4), range(32), range(16)):
        row, column = (
            16 * warp + lane // 4 + 8 * (i // 2 % 2),
            8 * (i // 4) + 2 * (lane % 4) + i % 2,
        )
        assert layout.element(32 * warp + lane, i) == [row, column]


@pytest.mark.parametrize("split", [(1, 1), (2, 1), (1, 2), (2, 2), (1, 3)])
def test_warpgroups_share_an_accumulator(split):
    layout = accumulator(256, 48, *split)
    assert_holds_each_element_once(layout)
    assert warpgroup_split(layout) == split
    assert warpgroup_split(coalesced((256, 48), layout.threads, 2)) is None


@pytest.mark.parametrize("columns, swizzle", [(16, 32), (96, 64), (128, 128)])
def test_swizzles_are_the_hardwares(columns, swizzle):
    layout = SharedLayout.for_tile((2, 16, columns), element_bytes=2)
    indices = np.indices(layout.shape)
    plain = layout.plain_offset(indices)
    assert layout.swizzle == swizzle
    assert sorted(plain.ravel()) == list(range(plain.size))
    hardware = 2 * plain ^ (2 * plain >> 7 & swizzle // 16 - 1) << 4
    assert (2 * (plain ^ layout.swizzle_mask(indices[1])) == hardware).all()


@pytest.mark.parametrize(
    "shape, shares, expected",
    [
        ((128, 128), 1, (128, 64, 1, 2)),
        ((512, 64), 1, (256, 64, 2, 1)),
        ((128, 64), 2, (64, 64, 2, 1)),
        ((1024,), 1, (1, 256, 1, 4)),
        ((8, 64), 2, None),
        ((8, 12), 1, None),
    ],
)
def test_boxes(shape, shares, expected):
    boxes = boxes_for(SharedLayout.for_tile(shape, element_bytes=2), shares)
    assert (boxes and (boxes.rows, boxes.columns, boxes.down, boxes.across)) == expected
