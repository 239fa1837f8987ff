"""Annotations that say how a kernel's work lies on the hardware."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torch_tilescale.language.buffers import MAX_TILE_ELEMENTS, Tile
from torch_tilescale.language.builder import current, here, mistake
from torch_tilescale.lowering.layout.fragment import FragmentLayout
from torch_tilescale.lowering.layout.written import Unfit, fit
from torch_tilescale.lowering.machine import H100, WARP
from torch_tilescale.lowering.schedule.model import MAX_WARPS

_MAX_THREADS = MAX_WARPS * WARP


class Fragment:
    """Which thread holds each element of a fragment, and in which of its registers.

    `forward_fn(*indices)` gives both, or the other two functions give one each. With `replicate`
    above 1, the function that gives the thread takes the copy's number last.
    """

    def __init__(
        self,
        shape: Sequence[int] | int,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        sized = self.shape and all(type(size) is int and size > 0 for size in self.shape)
        if not sized or math.prod(self.shape) > MAX_TILE_ELEMENTS:
            raise mistake(f"A layout has shape {shape!r}; it must be that of a fragment.")
        if type(replicate) is not int or not 1 <= replicate <= _MAX_THREADS:
            raise mistake(f"replicate is {replicate!r}; it must be from 1 to {_MAX_THREADS}.")
        if (forward_fn is None) == (forward_thread_fn is None) or (forward_fn and forward_index_fn):
            raise mistake(
                "T.Fragment takes forward_fn alone, or forward_thread_fn with or without "
                "forward_index_fn."
            )
        self._both, self._thread, self._slot = forward_fn, forward_thread_fn, forward_index_fn
        self._replicate = replicate

    @functools.cached_property
    def _layout(self) -> FragmentLayout:
        shape = (*self.shape, self._replicate)
        *indices, copy = np.indices(shape, sparse=True)
        arguments = [*indices, copy] if self._replicate > 1 else indices
        if self._both:
            both = _tabulate(self._both, arguments)
            if not isinstance(both, (tuple, list)) or len(both) != 2:
                raise Unfit("forward_fn must return a thread and a register")
            thread, slot = both
        else:
            assert self._thread
            thread = _tabulate(self._thread, arguments)
            slot = self._slot and _tabulate(self._slot, indices)
        threads = _integers(thread, shape)
        if threads.min() < 0 or threads.max() >= _MAX_THREADS:
            raise Unfit(f"it names threads {threads.min()} to {threads.max()}")
        return fit(threads, None if slot is None else _integers(slot, shape)[..., 0])


def _tabulate(function: Callable[..., Any], indices: Sequence[Any]) -> Any:
    """All elements are worked out at once, on arrays of their indices."""
    try:
        return function(*indices)
    except (TypeError, ValueError) as error:
        raise Unfit(
            f"its functions must be arithmetic on {len(indices)} integers ({error})"
        ) from None


def _integers(values: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(values, (list, tuple)) and len(values) == 1:
        (values,) = values
    if isinstance(values, (list, tuple)) or np.asarray(values).dtype.kind != "i":
        raise Unfit("a thread and a register must each be one integer")
    return np.broadcast_to(values, shape)


def annotate_layout(layouts: Mapping[Tile, Fragment]) -> None:
    """Fixes these fragments' layouts. Those of the fragments that they meet follow from them."""
    builder = current()
    if not isinstance(layouts, Mapping):
        raise mistake(f"T.annotate_layout was given {layouts!r}; it takes a dict.")
    for tile, layout in layouts.items():
        is_fragment = isinstance(tile, Tile) and tile.buffer.space == "fragment"
        if not is_fragment or not isinstance(layout, Fragment):
            raise mistake(f"T.annotate_layout maps a fragment to a T.Fragment, and got {tile!r}.")
        if layout.shape != tile.shape:
            raise mistake(f"{tile.name} has shape {tile.shape}, and its layout {layout.shape}.")
        if tile.name in builder.layouts:
            raise mistake(f"{tile.name} has a layout already.")
        try:
            builder.layouts[tile.name] = layout._layout, here()
        except Unfit as reason:
            raise mistake(f"{tile.name} cannot have this layout: {reason}.") from None


def annotate_min_blocks_per_sm(count: int) -> None:
    """Limits each thread's registers, so that this many blocks fit on a multiprocessor."""
    builder = current()
    most = min(H100.resident_blocks, H100.resident_warps * WARP // builder.kernel().threads)
    if type(count) is not int or not 1 <= count <= most:
        raise mistake(
            f"The count of blocks is {count!r}; a multiprocessor holds 1 to {most} blocks of "
            f"{builder.kernel().threads} threads."
        )
    builder.blocks_per_sm = count
