"""Fits the tensors of the fused GEMMs to their kernels, by arithmetic on layouts alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.ops.gemm.arrangement import (
    Padding,
    broadcast_strides,
    padded,
    readable,
    transposed,
)
from torch_tilescale.ops.gemm.problem import FusedVariant, Problem, SideBySideVariant, Spread
from torch_tilescale.runtime.binding import Layout

_SPREADS: tuple[Spread, ...] = ("scalar", "row", "column", "tile")


class Read(NamedTuple):
    """How the kernel sees the argument at `position`, or its copy."""

    position: int
    layout: Layout
    padding: Padding | None


class Written(NamedTuple):
    """How the kernel sees the result at `position`, from `offset` bytes into it."""

    position: int
    layout: Layout
    offset: int = 0


@dataclass(frozen=True)
class FusedArrangement:
    """The kernel's tensors, in its order."""

    problem: Problem
    reads: Sequence[Read]
    writes: Sequence[Written]

    @property
    def layouts(self) -> list[Layout]:
        return [read.layout for read in self.reads] + [write.layout for write in self.writes]


def arrange_fused(
    given: Sequence[Layout], results: Sequence[Layout], products: int, epilogue: str, joined: bool
) -> FusedArrangement:
    """`given` has a, each b and each input. They have been checked, and no result is empty."""
    operands = [_with_batch(layout) for layout in given[: 1 + products]]
    reads, transpose_a, transpose_b = _operands(operands)
    writes = [Written(index, _with_batch(layout)) for index, layout in enumerate(results)]
    (batch, m, _), (k, n) = writes[0].layout.shape, operands[1].shape[1:]
    if joined:
        half = writes[0].layout._replace(shape=(batch, m, n))
        offset = n * BYTES[half.dtype]
        second = half._replace(misalignment=offset % ALIGNMENT)
        writes[:1] = Written(0, half), Written(0, second, offset)
    inputs = []
    for index in range(1 + products, len(given)):
        spread, source = _varying_part(given[index], (batch, m, n))
        inputs.append((spread, source.dtype))
        reads.append(_aligned(index, source))
    aligned = all(write.layout.suits_tma_stores for write in writes)
    variant = FusedVariant(
        given[0].dtype, transpose_a, transpose_b, products, tuple(inputs), epilogue, aligned
    )
    return FusedArrangement(Problem(variant, batch, m, n, k), reads, writes)


def arrange_side_by_side(given: Sequence[Layout], results: Sequence[Layout]) -> FusedArrangement:
    """`given` has a, each b and each bias, which is empty where there is none."""
    first_bias = 1 + len(results)
    reads, transpose_a, transpose_b = _operands(given[:first_bias])
    biased = not all(bias.is_empty for bias in given[first_bias:])
    if biased:
        reads += [_aligned(index, given[index]) for index in range(first_bias, len(given))]
    writes = [Written(index, layout) for index, layout in enumerate(results)]
    aligned = all(layout.suits_tma_stores for layout in results)
    variant = SideBySideVariant(
        given[0].dtype, transpose_a, transpose_b, len(results), biased, aligned
    )
    (m, k), (n, *more_n) = given[0].shape, (layout.shape[1] for layout in results)
    return FusedArrangement(Problem(variant, 1, m, n, k, tuple(more_n)), reads, writes)


def _operands(operands: Sequence[Layout]) -> tuple[list[Read], bool, bool]:
    """The reads of a and each b, and whether a and all of b are transposed."""
    found = [readable(operand) for operand in operands[:2]]
    found += [readable(operand, transpose=found[1][1]) for operand in operands[2:]]
    reads = [
        Read(index, transposed(layout) if transpose else layout, padding)
        for index, (layout, transpose, padding) in enumerate(found)
    ]
    return reads, found[0][1], found[1][1]


def _with_batch(layout: Layout) -> Layout:
    if len(layout.shape) == 3:
        return layout
    return layout._replace(shape=(1, *layout.shape), strides=(0, *layout.strides))


def _varying_part(layout: Layout, shape: tuple[int, int, int]) -> tuple[Spread, Layout]:
    """An input's batch, and those of the other two axes that it is not broadcast along."""
    step, down, across = broadcast_strides(layout, 3)
    axes = [
        (size, stride) for size, stride in zip(shape[1:], (down, across), strict=True) if stride
    ]
    sizes, strides = zip((shape[0] if step else 1, step), *axes, strict=True)
    return _SPREADS[2 * bool(down) + bool(across)], layout._replace(shape=sizes, strides=strides)


def _aligned(index: int, source: Layout) -> Read:
    if source.suits_tma:
        return Read(index, source, None)
    return Read(index, padded(source), Padding(source, padded(source)))
