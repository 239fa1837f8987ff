import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from runtime.handwritten_kernels import RESIZE, SCALE

from torch_tilescale.runtime import executable
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.executable import Executable, misaligned

scale, resize = Executable(SCALE), Executable(RESIZE)


def test_building_needs_no_gpu():
    assert b".text.resize" in resize.build().binary


def test_sizes_strides_and_numbers_reach_the_kernel(device):
    x = torch.randn(900, device=device)[1::3]
    for factor, extra in [(2.0, 5), (-0.5, 5), (2, 200)]:
        y = torch.zeros(300 + extra, device=device)
        scale(x, y, factor, extra)
        assert torch.equal(y, F.pad(factor * x, (0, extra), value=-1))


def test_zero_and_negative_zero_are_different_calls(device):
    x, y = torch.ones(1, device=device), torch.ones(1, device=device)
    for factor in (0.0, -0.0):
        scale(x, y, factor, 0)
        assert repr(y.item()) == repr(factor)


def test_a_persistent_kernel_covers_every_tile_at_each_address(device):
    rows = 300 if device == "cpu" else 30_000
    sources = torch.randn(3, rows, 32, device=device)[..., :20]
    results = torch.full((3, rows + 9, 24), torch.nan, device=device)
    for src, dst in zip(sources, results, strict=True):
        resize(src, dst)
    assert torch.equal(results, F.pad(sources, (0, 4, 0, 9)))


@pytest.mark.parametrize("pitch", [0, 1, 7])
def test_the_stride_of_a_single_row_does_not_matter(device, pitch):
    src = torch.randn(8, device=device).as_strided((1, 8), (pitch, 1))
    dst = torch.zeros(1, 8, device=device)
    resize(src, dst)
    assert torch.equal(dst, src)


def test_an_empty_tensor_drops_stores_and_loads_zeros(device):
    full, empty = torch.ones(4, 8, device=device), torch.empty(0, 7, device=device)
    resize(full, empty)
    resize(empty, full)
    assert not full.any()


def test_an_empty_grid_builds_and_launches_nothing(device):
    fresh, empty = Executable(SCALE), torch.empty(0, device=device)
    fresh(empty, empty, 1.0, 0)
    assert not fresh._cubins and fresh._emulated is None


def test_autograd_notices_a_written_tensor():
    y = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * y).sum()
    scale(torch.ones(4), y, 2.0, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(executable, "MAX_PLANS", 4)
    fresh = Executable(SCALE)
    for n in range(1, 12):
        y = torch.zeros(n)
        fresh(torch.ones(n), y, 1.0, 0)
        assert y.all() and len(fresh._plans) <= 4


def test_threads_share_a_kernel(device):
    sources = torch.randn(16, 40, 32, device=device)
    results = torch.zeros_like(sources)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(resize, sources, results))
    assert torch.equal(results, sources)


@pytest.mark.gpu
def test_a_first_launch_can_be_captured():
    src, dst = torch.randn(64, 32, device="cuda"), torch.zeros(64, 32, device="cuda")
    cleared, empty = torch.ones_like(dst), torch.empty(0, 32, device="cuda")
    # A new kernel is a new module, which has to be loaded during the capture.
    source = RESIZE.source.replace("resize(", "captured(")
    fresh = Executable(dataclasses.replace(RESIZE, name="captured", source=source))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fresh(src, dst)
        fresh(empty, cleared)
    assert not dst.any()
    src.normal_()
    graph.replay()
    assert torch.equal(dst, src) and not cleared.any()


V, M = torch.zeros(8), torch.zeros(4, 8)
HUGE = V[:1].expand(2**31)


@pytest.mark.parametrize(
    ("kernel", "values", "message"),
    [
        (scale, (V, V), "scale was given 2 arguments; it takes 4: x, y, factor, extra."),
        (scale, ([1.0], V, 1.0, 0), "x is a list; it must be a tensor."),
        (scale, (V, V, V, 0), "factor is a Tensor; it must be a number."),
        (scale, (V, V, 1.0, 0.5), "extra is a float; it must be an integer."),
        (scale, (V, V, 1.0, 2**31), "extra is 2147483648; it must fit in int32"),
        (scale, (V, V.half(), 1.0, 0), "y is float16; it must be float32."),
        (scale, (M, V, 1.0, 0), "x has shape (4, 8); it must have 1 dimensions, (n)."),
        (scale, (V, V.to("meta"), 1.0, 0), "y is on meta; it must be on cuda or cpu."),
        (scale, (V.to_sparse(), V, 1.0, 0), "x has layout torch.sparse_coo; it must be a dense"),
        (scale, (torch._neg_view(V), V, 1.0, 0), "x is a lazily negated view"),
        (scale, (torch._efficientzerotensor(8), V, 1.0, 0), "x has no memory behind it"),
        (
            scale,
            (V, V, 1.0, 1),
            "y has shape (8,); it must be (9,) (n = 8 from x.shape[0], extra = 1 as passed).",
        ),
        (scale, (V[:4], V[::2], 1.0, 0), "y has strides (2,); its stride(0) must be 1."),
        (scale, (HUGE, V[:0], 1.0, -(2**31)), "n, from x.shape[0], is 2147483648; it must fit in"),
        (resize, (M.T, M), "src has strides (1, 8); its stride(1) must be 1."),
        (resize, (M, M[:, 1:]), "dst starts 4 bytes past a multiple of 16"),
        (resize, (M, M[:, :5]), "dst has shape (4, 5); its rows must be a multiple of 16 bytes"),
        (resize, (torch.zeros(4, 7), M), "src has strides (7, 1); all but the innermost must be"),
        (resize, (V.expand(4, 8), M), "src has shape (4, 8) and strides (0, 1), which TMA cannot"),
    ],
)
def test_bad_arguments_are_named(kernel, values, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        kernel(*values)


def test_a_planned_shape_is_still_checked_for_alignment():
    storage = torch.zeros(33)
    resize(storage[:32].view(4, 8), M)
    with pytest.raises(ArgumentError, match="src starts 4 bytes past"):
        resize(storage[1:].view(4, 8), M)


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ArgumentError, match="dst is on cpu; it must be on cuda:0, as src is"):
        resize(M.cuda(), M)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (M, False),
        (M[:, :5], False),
        (torch.zeros(1, 7), False),
        (torch.zeros(0, 7), False),
        ("not a tensor", False),
        (M[:, 1:], True),
        (torch.zeros(4, 7), True),
        (M[:, ::2], True),
        (V.expand(4, 8), True),
    ],
)
def test_misaligned(tensor, expected):
    assert misaligned(RESIZE.params, (tensor, M)) == ({"src"} if expected else set())


def test_a_written_tensor_is_misaligned_if_its_rows_end_between_chunks():
    assert misaligned(RESIZE.params, (M[:, :5], M[:, :5])) == {"dst"}
