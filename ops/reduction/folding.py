"""Views a tensor of any rank as groups of rows, by arithmetic on its strides."""

from collections.abc import Mapping
from typing import NamedTuple

from torch_tilescale.runtime.binding import Layout


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # One for each tensor.


def fold(
    matrices: Mapping[str, Layout], per_row: Mapping[str, Layout], dim: int
) -> dict[str, Layout] | None:
    """`matrices` become (groups, rows, width), with `dim` last. `per_row` tensors lack that
    dimension, and keep any that they have after the others. None if two strides are not enough."""
    moved = {name: _moved_last(layout, dim) for name, layout in matrices.items()}
    *outer, _ = next(iter(moved.values())).shape
    layouts = {**moved, **per_row}
    axes: list[_Axis] = []
    for place, size in enumerate(outer):
        strides = tuple(layout.strides[place] for layout in layouts.values())
        if axes and axes[-1].strides == tuple(stride * size for stride in strides):
            size *= axes.pop().size
        if size != 1:
            axes.append(_Axis(size, strides))
    unused = (0,) * len(layouts)
    if 0 in outer:
        axes = [_Axis(0, unused)]
    if len(axes) > 2:
        return None
    groups, rows = [_Axis(1, unused)] * (2 - len(axes)) + axes
    return {
        name: layout._replace(
            shape=(groups.size, rows.size, *layout.shape[len(outer) :]),
            strides=(groups.strides[n], rows.strides[n], *layout.strides[len(outer) :]),
        )
        for n, (name, layout) in enumerate(layouts.items())
    }


def _moved_last(layout: Layout, dim: int) -> Layout:
    def moved(values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[:dim], *values[dim + 1 :], values[dim])

    return layout._replace(shape=moved(layout.shape), strides=moved(layout.strides))
