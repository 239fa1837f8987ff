"""Fits matmul's operands, of any rank and strides, to the three dimensions that a kernel has.

This is arithmetic on layouts alone: no tensor is touched and no view is made.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.gemm.problem import BiasKind, Problem, Variant
from torch_tilescale.runtime.binding import Layout

_MAX_ROWS = 2**31 - 1  # TMA's coordinates are int32.
_CACHE_LINE_BYTES = 128


class Padding(NamedTuple):
    """An operand that TMA cannot read is copied from `source`, a view of it, into `buffer`."""

    source: Layout
    buffer: Layout


@dataclass(frozen=True)
class Arrangement:
    """`layouts` are the kernel's tensors, in its order: a, b, c and any bias.

    There is one launch for each item of `offsets`, which gives the bytes to add to each address.
    Only batch dimensions that no single stride can walk need more than one.
    """

    problem: Problem
    layouts: tuple[Layout, ...]
    offsets: tuple[tuple[int, ...], ...]
    pad_a: Padding | None
    pad_b: Padding | None


class _Axis(NamedTuple):
    """A dimension of the output, and each tensor's stride along it: 0 where it is broadcast."""

    size: int
    a: int
    b: int
    c: int
    bias: int

    @property
    def strides(self) -> tuple[int, ...]:
        return self[1:]

    def merged(self, inner: "_Axis") -> "_Axis | None":
        """One axis that walks this one and `inner` together, if there is one."""
        if inner.size == 1:
            return self
        if self.strides != tuple(stride * inner.size for stride in inner.strides):
            return None
        return inner._replace(size=self.size * inner.size)


def contiguous(dtype: str, shape: tuple[int, ...]) -> Layout:
    return Layout(dtype, shape, _packed_strides(shape, multiple=1))


def arrange(a: Layout, b: Layout, out: Layout, bias: Layout | None) -> Arrangement:
    """The operands have been checked, and `out` is not empty."""
    a, transpose_a, pad_a = readable(a)
    b, transpose_b, pad_b = readable(b)
    dtype, rank, (m, n), k = a.dtype, len(out.shape), out.shape[-2:], a.shape[-1]
    of_a, of_b, of_c = (broadcast_strides(x, rank) for x in (a, b, out))
    of_bias = broadcast_strides(bias, rank) if bias else (0,) * rank

    axes = _merge([_Axis(*row) for row in zip(out.shape, of_a, of_b, of_c, of_bias, strict=True)])
    rows = _Axis(m, of_a[-2], 0, of_c[-2], of_bias[-2])
    if axes and (folded := _fold(axes[-1], rows, transpose_a, k)):
        axes, rows = axes[:-1], folded
    *looped, batch = sorted(axes, key=lambda axis: axis.size) or [_Axis(1, 0, 0, 0, 0)]

    width = BYTES[dtype]
    c = Layout(dtype, (batch.size, rows.size, n), (batch.c, rows.c, 1), out.misalignment)
    layouts = [
        _operand(dtype, batch.size, batch.a, (rows.size, k), (rows.a, of_a[-1]), transpose_a),
        _operand(dtype, batch.size, batch.b, (k, n), of_b[-2:], transpose_b),
        c,
    ]
    kind: BiasKind = "none"
    if bias and not any(of_bias[:-1]) and (n == 1 or of_bias[-1] == 1) and not bias.misalignment:
        kind = "row"
        layouts.append(Layout(dtype, (n,), (1,)))
    elif bias:
        kind = "strided"
        strides = (batch.bias, rows.bias, of_bias[-1])
        layouts.append(Layout(dtype, c.shape, strides, bias.misalignment))

    aligned_output = c.suits_tma_stores and not any(axis.c * width % ALIGNMENT for axis in looped)
    variant = Variant(dtype, transpose_a, transpose_b, kind, aligned_output)
    problem = Problem(variant, batch.size, rows.size, n, k)
    return Arrangement(problem, tuple(layouts), _offsets(looped, width, len(layouts)), pad_a, pad_b)


def readable(operand: Layout, transpose: bool | None = None) -> tuple[Layout, bool, Padding | None]:
    """The layout that the kernel reads, whether it is transposed, and any copy that makes it.
    A kernel that reads several operands alike gives `transpose`."""
    pairs = zip(operand.shape[:-2], operand.strides, strict=False)
    batch = tuple(size if stride else 1 for size, stride in pairs)
    source = operand._replace(shape=(*batch, *operand.shape[-2:]))
    if source.suits_tma and not transpose:
        return source, False, None
    if transposed(source).suits_tma and transpose is not False:
        return source, True, None
    if transpose is None:  # Keeping the order of the source makes the copy a coalesced one.
        transpose = source.strides[-2] == 1 and source.strides[-1] != 1
    buffer = transposed(padded(transposed(source))) if transpose else padded(source)
    return buffer, transpose, Padding(source, buffer)


def padded(source: Layout) -> Layout:
    # Rows that start on a cache line load faster, which is worth the memory once rows are long.
    width = BYTES[source.dtype]
    long_rows = source.shape[-1] * width >= 8 * _CACHE_LINE_BYTES
    multiple = (_CACHE_LINE_BYTES if long_rows else ALIGNMENT) // width
    return Layout(source.dtype, source.shape, _packed_strides(source.shape, multiple))


def _packed_strides(shape: tuple[int, ...], multiple: int) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, ceildiv(strides[0] * max(size, 1), multiple) * multiple)
    return tuple(strides)


def transposed(layout: Layout) -> Layout:
    shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (layout.shape, layout.strides))
    return layout._replace(shape=shape, strides=strides)


def broadcast_strides(layout: Layout, rank: int) -> tuple[int, ...]:
    own = (stride if layout.stride_matters(d) else 0 for d, stride in enumerate(layout.strides))
    return (*(0,) * (rank - len(layout.shape)), *own)


def _merge(output_axes: list[_Axis]) -> list[_Axis]:
    """The fewest axes that walk the batch dimensions, outermost first."""
    axes: list[_Axis] = []
    for axis in output_axes[:-2]:
        if axes and (merged := axes[-1].merged(axis)):
            axes[-1] = merged
        elif axis.size > 1:
            axes.append(axis)
    return axes


def _fold(batch: _Axis, rows: _Axis, transpose_a: bool, k: int) -> _Axis | None:
    """The batch as more rows of `a`, which fills tiles better, if all of it shares one `b`."""
    folded = batch.merged(rows)
    if folded is None or folded.b or folded.size > _MAX_ROWS:
        return None
    readable = k == 0 or (folded.a == 1 if transpose_a else folded.a > 0)
    return folded if readable else None


def _operand(
    dtype: str,
    batch: int,
    batch_stride: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    transpose: bool,
) -> Layout:
    layout = Layout(dtype, (batch if batch_stride else 1, *shape), (batch_stride, *strides))
    return transposed(layout) if transpose else layout


def _offsets(looped: list[_Axis], width: int, tensors: int) -> tuple[tuple[int, ...], ...]:
    return tuple(
        tuple(
            width * sum(i * axis.strides[tensor] for i, axis in zip(index, looped, strict=True))
            for tensor in range(tensors)
        )
        for index in itertools.product(*(range(axis.size) for axis in looped))
    )
