"""Every design is right and builds cleanly, and the formula chooses sensibly among them."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_tilescale.ops.gemm import kernels, menu, speed
from torch_tilescale.ops.gemm.designs import Design, designs_for
from torch_tilescale.ops.gemm.problem import FusedVariant, Problem, Variant
from torch_tilescale.ops.gemm.tiles import Tile

LAYOUTS = {
    name: Variant("bfloat16", name[0] == "t", name[1] == "t", "none", True)
    for name in ("nt", "nn", "tn", "tt")
}
LINEAR, GRADIENT = LAYOUTS["nt"], LAYOUTS["tn"]
SILU = (
    "v1; float32 input(0); float32 neg(0); float32 exp(1); float32 constant(1.0); "
    "float32 add(2, 3); float32 div(0, 4); bfloat16 cast(5); return 6"
)
ADD = (
    "v1; float32 input(0); bfloat16 input(1); float32 cast(1); float32 add(0, 2); "
    "bfloat16 cast(3); return 4"
)
GATED = "v1; float32 input(0); float32 input(1); float32 mul(0, 1); bfloat16 cast(2); return 3"
ACTIVATED = FusedVariant("bfloat16", False, True, 1, (), SILU, True)
RESIDUAL = FusedVariant("bfloat16", False, True, 1, (("tile", "bfloat16"),), ADD, True)
# One of each kind of store, of box and of schedule. The GPU runs them all.
UNUSUAL = [
    ("nt", Design(Tile(128, 208))),
    ("nt", Design(Tile(64, 96))),
    ("nn", Design(Tile(128, 160), teams=2, multicast=True)),
    ("tn", Design(Tile(192, 192))),
    ("tt", Design(Tile(32, 64, 128))),
]


def built(monkeypatch, variant, design):
    monkeypatch.setattr(menu, "design_of", lambda _: design)
    return kernels.select(Problem(variant, 1, 4096, 4096, 4096))


def assert_exact(kernel, variant, device, batch, m, n, k):
    def stored(flipped, rows, columns):
        shape = (batch, columns, rows) if flipped else (batch, rows, columns)
        tensor = torch.randint(-2, 3, shape, device=device).bfloat16()
        return tensor, (tensor.mT if flipped else tensor).double()

    (a, left), (b, right) = stored(variant.transpose_a, m, k), stored(variant.transpose_b, k, n)
    c = torch.full((batch, m, n), torch.nan, dtype=torch.bfloat16, device=device)
    kernel(a, b, c)
    assert torch.equal(c, (left @ right).bfloat16())


@pytest.mark.parametrize(("layout", "design"), UNUSUAL)
def test_a_design_on_ragged_edges(monkeypatch, device, layout, design):
    assert design in designs_for(LAYOUTS[layout])
    kernel = built(monkeypatch, LAYOUTS[layout], design)
    for sizes in ((2, 328, 424, 136), (1, 8, 24, 72)):
        assert_exact(kernel, LAYOUTS[layout], device, *sizes)
    cubin = kernel.build()
    assert (cubin.spill_bytes, cubin.notices) == (0, ())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_every_design_on_many_tiles_a_block(monkeypatch, layout):
    for design in designs_for(LAYOUTS[layout]):
        kernel = built(monkeypatch, LAYOUTS[layout], design)
        assert_exact(kernel, LAYOUTS[layout], "cuda", 2, 2120, 2344, 1096)


@pytest.mark.parametrize("variant", [GRADIENT, RESIDUAL])
def test_the_compiler_has_the_schedule_that_each_design_counts_on(monkeypatch, variant):
    for design in designs_for(variant):
        monkeypatch.setattr(menu, "design_of", lambda _, design=design: design)
        schedule = kernels.choose(Problem(variant, 1, 4096, 4096, 4096)).candidate.schedule
        consumer = schedule.roles[-1]
        found = consumer.teams, consumer.team_warps // 4, schedule.grid.cluster > 1
        assert found == (design.teams, design.warpgroups, design.multicast), design


@pytest.mark.parametrize(("n", "k"), [(768, 768), (768, 3072), (1600, 6400), (14336, 4096)])
def test_any_count_of_tokens_gets_one_of_six_designs(n, k):
    counts = {round(1.07**step) for step in range(170)}
    assert 1 < len({menu.design_of(Problem(LINEAR, 1, m, n, k)) for m in counts}) <= 6
    assert len({menu.design_of(Problem(GRADIENT, 1, n, k, m)) for m in counts}) <= 6


def test_a_tile_is_chosen_to_fill_the_last_round():
    def tile(m, n):
        return menu.design_of(Problem(GRADIENT, 1, m, n, 16384)).tile[:2]

    assert [tile(1024, 4096), tile(1024, 3072), tile(1024, 2048)] == [
        (128, 256), (128, 192), (128, 128),
    ]  # fmt: skip


def test_a_long_k_leaves_an_activation_exposed_on_the_largest_tile():
    assert menu.design_of(Problem(ACTIVATED, 1, 8192, 2048, 8192)).tile == Tile(128, 256)
    assert menu.design_of(Problem(ACTIVATED, 1, 16384, 3072, 768)).teams == 2


@pytest.mark.parametrize(
    ("transpose_b", "n", "k", "shares"),
    [
        (False, 12288, 768, False),
        (False, 12296, 768, True),
        (True, 12296, 768, False),
        (True, 12288, 776, True),
    ],
)
def test_weights_whose_rows_straddle_cache_lines_are_multicast(transpose_b, n, k, shares):
    variant = Variant("bfloat16", False, transpose_b, "none", True)
    assert menu.design_of(Problem(variant, 1, 8192, n, k)).multicast == shares


def test_an_array_of_sizes_gives_each_ones_estimate():
    counts, design = [1, 100, 5000], Design(Tile(128, 192), teams=2)
    together = speed.microseconds(Problem(RESIDUAL, 2, np.array(counts), 1600, 640), design)
    apart = [speed.microseconds(Problem(RESIDUAL, 2, m, 1600, 640), design) for m in counts]
    assert together == pytest.approx(apart)


@pytest.mark.parametrize("sizes", [(1, 1, 0), (1, 1, 1), (2**31 - 1, 8, 2**31 - 1)])
def test_extreme_sizes_have_an_estimate(sizes):
    assert 0 < menu.microseconds(Problem(LINEAR, 1, *sizes)) < np.inf


def test_a_gated_pair_takes_turns_where_the_rounds_are_as_full():
    gated = FusedVariant("bfloat16", False, True, 2, (), GATED, True)
    assert menu.design_of(Problem(gated, 1, 8192, 8192, 2048)) == Design(Tile(128, 96), teams=2)


@pytest.mark.parametrize(
    ("sizes", "left"),
    [((4096, 4096, 4096), False), ((8, 4096, 8192), False), ((768, 768, 16384), True)],
)
def test_a_bias_or_an_odd_width_does_not_change_what_is_left_to_cublas(sizes, left):
    variants = LINEAR, Variant("bfloat16", False, True, "strided", False)
    assert [menu.is_vendor_faster(Problem(v, 1, *sizes)) for v in variants] == [left] * 2


def test_the_pages_example():
    page = (Path(__file__).parents[2] / "docs" / "gemm.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
