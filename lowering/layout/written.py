"""Finds the digits of a layout that a program gives as a table of threads and registers."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch_tilescale.lowering.layout.fragment import Digit, FragmentLayout
from torch_tilescale.lowering.sizes import ceildiv

_IRREGULAR = (
    "its threads must count up regularly, as a sum of terms such as `i // 8 % 4 * 32`, each of "
    "which uses one index or the copy's number"
)


class Unfit(ValueError):
    """Says why a table is not a layout."""


@dataclass(frozen=True)
class _Piece:
    """Along `dim`, each `place` elements move `step` threads on, or if that is 0, to a `slot`."""

    dim: int
    place: int
    extent: int
    step: int
    slot: int


def fit(threads: Any, slots: Any | None) -> FragmentLayout:
    """`threads` is indexed by element and then by copy, and `slots` by element. Registers cannot
    be told apart, so slots give only their order. The result's `threads` is the least it needs."""
    shape, first = threads.shape[:-1], int(threads.flat[0])
    offsets = threads - first
    if slots is not None:
        pairs = threads[..., 0] * (int(slots.max()) + 1) + slots
        if len(np.unique(pairs)) < pairs.size:
            raise Unfit("it puts two elements in one register of one thread")
    pieces = [p for dim in range(threads.ndim) for p in _pieces(offsets, slots, dim)]
    indices = np.indices(threads.shape, sparse=True)
    if (offsets != sum(indices[p.dim] // p.place % p.extent * p.step for p in pieces)).any():
        raise Unfit(_IRREGULAR)
    if any(p.dim == len(shape) and not p.step for p in pieces):
        raise Unfit("it gives two copies of an element to one thread")
    digits = _thread_digits([p for p in pieces if p.step], threads.shape)
    end = first + max((d.stride * d.extent for d in digits.values()), default=1)
    stride = 1
    for piece in sorted((p for p in pieces if not p.step), key=lambda p: (p.slot, -p.dim, p.place)):
        digits[piece] = Digit(piece.extent, stride, in_thread=False)
        stride *= piece.extent
    dims = (tuple(digits[p] for p in pieces[::-1] if p.dim == dim) for dim in range(len(shape)))
    return FragmentLayout(shape, end, tuple(dims), range(first, end))


def among(layout: FragmentLayout, threads: int) -> FragmentLayout:
    """A fitted layout in a role of this many threads."""
    part = None if layout.holders == range(threads) else layout.holders
    return replace(layout, threads=threads, part=part)


def _pieces(offsets: Any, slots: Any | None, dim: int) -> list[_Piece]:
    def along(table: Any) -> Any:
        line = table[tuple(slice(None) if d == dim else 0 for d in range(table.ndim))]
        return line - line[0]

    threads = along(offsets)
    registers = along(slots) if slots is not None and dim < slots.ndim else np.zeros_like(threads)
    pieces, place = [], 1
    while place < len(threads):
        step, slot = int(threads[place]), int(registers[place])
        if step < 0:
            raise Unfit(_IRREGULAR)
        counts = np.arange(ceildiv(len(threads), place))
        regular = threads[::place] == counts * step
        if not step:
            regular &= registers[::place] == counts * slot
        extent = len(counts) if regular.all() else int(regular.argmin())
        pieces.append(_Piece(dim, place, extent, step, abs(slot)))
        place *= extent
    return pieces


def _thread_digits(pieces: list[_Piece], shape: tuple[int, ...]) -> dict[_Piece, Digit]:
    pieces = sorted(pieces, key=lambda piece: piece.step)
    digits = {piece: Digit(piece.extent, piece.step, in_thread=True) for piece in pieces}
    for low, high in itertools.pairwise(pieces):
        top = low.step * low.extent
        if high.step % top:
            # Rows of 48 threads that start every 64 are rows of 64 that hang over the edge.
            outermost = math.prod((low.place, low.extent)) >= shape[low.dim]
            if high.step < top or high.step % low.step or not outermost:
                raise Unfit(_IRREGULAR)
            digits[low] = replace(digits[low], extent=high.step // low.step)
    return digits
