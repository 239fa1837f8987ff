"""The arithmetic that fits operands to a kernel, checked with torch views in place of a kernel."""

import random

import pytest
import torch

from torch_tilescale.ops.gemm.arrangement import arrange
from torch_tilescale.runtime.executable import layout_of


def half(*shape):
    return torch.randint(-3, 4, shape).half()


def arranged(a, b, bias=None, out=None):
    if out is None:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        out = half(*batch, a.shape[-2], b.shape[-1])
    return arrange(*(None if x is None else layout_of(x) for x in (a, b, out, bias)))


def padded(operand, padding):
    if padding is None:
        return operand
    buffer = torch.empty_strided(padding.buffer.shape, padding.buffer.strides, dtype=operand.dtype)
    return buffer.copy_(operand.as_strided(padding.source.shape, padding.source.strides))


def carry_out(plan, a, b, bias, out):
    """Do what the launches would, and hold each to the contract in `Variant`."""
    problem, variant = plan.problem, plan.problem.variant
    tensors = [padded(a, plan.pad_a), padded(b, plan.pad_b), out, bias]
    for offsets in plan.offsets:
        a, b, c, *bias = (
            x.as_strided(layout.shape, layout.strides, x.storage_offset() + offset // 2)
            for x, layout, offset in zip(tensors, plan.layouts, offsets, strict=False)
        )
        assert layout_of(a).suits_tma and layout_of(b).suits_tma
        assert layout_of(c).suits_tma_stores or not variant.aligned_output
        assert variant.bias != "row" or layout_of(bias[0]).suits_tma
        a, b = a.mT if variant.transpose_a else a, b.mT if variant.transpose_b else b
        assert (*c.shape, a.shape[2]) == (problem.batch, problem.m, problem.n, problem.k)
        c.copy_(a.float() @ b.float() + sum(bias))


def random_view(rng, shape, output=False):
    """A tensor of this shape, in any order, with gaps, an offset or repeated elements."""
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
        order.sort(key=lambda dim: output and dim == len(shape) - 1)
    strides, extent = [0] * len(shape), 1 if output else rng.choice([1, 1, 1, 1, 2])
    multiple = rng.choice([1, 8, 8])
    for dim in reversed(order):
        if output or rng.random() > 0.1:
            strides[dim] = extent
            extent = -(-extent * max(shape[dim], 1) // multiple) * multiple
    return half(extent + 8).as_strided(shape, strides, rng.choice([0, 0, 0, 8, 3]))


def random_broadcast(rng, shape):
    kept = shape[rng.choice([0, 0, rng.randint(0, len(shape))]) :]
    return tuple(rng.choice([size, size, 1]) for size in kept)


def test_random_layouts_give_matmuls_result():
    rng, seen = random.Random(0), set()
    for _ in range(3000):
        batch = tuple(rng.choice([1, 2, 3]) for _ in range(rng.randint(0, 3)))
        m, n, k = rng.choice([1, 5, 8]), rng.choice([1, 7, 16]), rng.choice([0, 1, 3, 8])
        a = random_view(rng, (*random_broadcast(rng, batch), m, k))
        b = random_view(rng, (*random_broadcast(rng, batch), k, n))
        expected = a.float() @ b.float()
        bias = random_view(rng, random_broadcast(rng, expected.shape))
        bias = rng.choice([None, bias])
        out = random_view(rng, expected.shape, output=True)

        plan = arranged(a, b, bias, out)
        carry_out(plan, a, b, bias, out)
        assert torch.equal(out.float(), expected if bias is None else expected + bias)
        seen.add(plan.problem.variant)
    assert len(seen) == 2 * 2 * 3 * 2


@pytest.mark.parametrize(
    ("a", "b", "batch_and_rows", "launches"),
    [
        (half(4, 5, 8), half(8, 8), (1, 20), 1),
        (half(2, 3, 5, 8), half(1, 8, 8), (1, 30), 1),
        (half(4, 5, 8), half(8, 8).expand(4, 8, 8), (1, 20), 1),
        (half(4, 9, 8)[:, -1:], half(8, 8), (1, 4), 1),
        (half(4, 9, 8)[:, :5], half(8, 8), (4, 5), 1),
        (half(4, 8, 16).mT, half(8, 8), (4, 16), 1),
        (half(5, 8), half(4, 8, 8), (4, 5), 1),
        (half(2, 3, 5, 8), half(2, 3, 8, 8), (6, 5), 1),
        (half(2, 5, 3, 8).transpose(1, 2), half(2, 3, 8, 8), (3, 5), 2),
        (half(7, 1, 5, 8), half(1, 3, 8, 8), (7, 5), 3),
        (half(1, 7), half(7, 8), (1, 1), 1),
        (half(5, 1), half(1, 3), (1, 5), 1),
    ],
)
def test_views_that_need_no_copy(a, b, batch_and_rows, launches):
    plan = arranged(a, b)
    assert (plan.pad_a, plan.pad_b) == (None, None)
    assert ((plan.problem.batch, plan.problem.m), len(plan.offsets)) == (batch_and_rows, launches)


@pytest.mark.parametrize(
    ("a", "shape", "strides"),
    [
        (half(5, 7), (5, 7), (8, 1)),
        (half(7, 5).T, (5, 7), (1, 8)),
        (half(5, 1001), (5, 1001), (1024, 1)),
        (half(5, 7).expand(100, 5, 7), (1, 5, 7), (40, 8, 1)),
    ],
)
def test_a_copy_keeps_its_order_and_repeats_no_batch(a, shape, strides):
    buffer = arranged(a, half(a.shape[-1], 8)).pad_a.buffer
    assert (buffer.shape, buffer.strides) == (shape, strides)


@pytest.mark.parametrize(
    ("bias", "kind"),
    [
        (half(8), "row"),
        (half(1, 1, 8), "row"),
        (half(8).expand(2, 5, 8), "row"),
        (half(9)[1:], "strided"),
        (half(5, 1), "strided"),
        (half(), "strided"),
    ],
)
def test_which_biases_are_rows(bias, kind):
    assert arranged(half(2, 5, 8), half(8, 8), bias).problem.variant.bias == kind
