"""How the threads that share a line of a tile can combine it: by shuffles, then by memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_tilescale.lowering.layout.fragment import Digit, FragmentLayout
from torch_tilescale.lowering.machine import WARP
from torch_tilescale.lowering.sizes import ceildiv


@dataclass(frozen=True)
class Lines:
    """After xor-shuffles by `masks`, each line is down to a few partial results. `partials` lays
    those out: it is the tile's layout, with one element for each of them along `dim`."""

    dim: int
    masks: tuple[int, ...]
    partials: FragmentLayout

    @property
    def parts(self) -> int:
        return self.partials.shape[self.dim]

    @property
    def results(self) -> FragmentLayout:
        """Each line's result, in every thread that held some of the line."""
        return self.partials.without(self.dim)

    def stay_in_warps(self, out: FragmentLayout) -> bool:
        """Whether shuffles alone leave the results where `out` wants them."""
        return self.parts == 1 and self.results.squeezed().merged() == out.squeezed().merged()

    def warps(self, out: FragmentLayout) -> range:
        """Those that must meet to bring the results to `out`."""
        both = self.partials.holders, out.holders
        return warps_of(range(min(r.start for r in both), max(r.stop for r in both)))


@dataclass(frozen=True)
class Stretches:
    """A scan's warps can join the innermost digits of a line, which `joined` lists from the inside.
    That leaves `count` stretches. `totals` says which threads hold each."""

    joined: tuple[Digit, ...]
    count: int
    totals: FragmentLayout

    @property
    def length(self) -> int:
        return math.prod(digit.extent for digit in self.joined)

    @property
    def lines(self) -> int:
        return math.prod(self.totals.shape) // self.count


def warps_of(threads: range) -> range:
    return range(threads.start // WARP, ceildiv(threads.stop, WARP))


def row_major(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    return sum(index * math.prod(shape[d + 1 :]) for d, index in enumerate(indices))


def lines_of(layout: FragmentLayout, dim: int) -> Lines:
    halves = [_split(layout, digit) for digit in layout.lane_digits(dim)]
    masks = tuple(mask for _, lanes in halves for mask in lanes.masks)
    return Lines(dim, masks, _with_digits(layout, dim, [apart for apart, _ in halves]))


def stretches_of(layout: FragmentLayout, dim: int) -> Stretches:
    joined, rest = [], list(layout.digits[dim])
    while rest:
        digit = rest.pop()
        apart, near = _split(layout, digit) if digit.in_thread else (None, digit)
        joined += [near] * (near.extent > 1)
        if apart and apart.extent > 1:
            rest.append(apart)
            break
    totals = _with_digits(layout, dim, rest)
    return Stretches(tuple(joined), totals.shape[dim], totals)


def _split(layout: FragmentLayout, digit: Digit) -> tuple[Digit, Digit]:
    """A digit of the thread's number as two, of which xor-shuffles reach across the inner."""
    in_step = layout.holders.start % WARP == 0 and WARP % digit.stride == 0
    lanes = math.gcd(digit.extent, WARP // digit.stride) if in_step else 1
    apart = Digit(digit.extent // lanes, digit.stride * lanes, in_thread=True)
    return apart, replace(digit, extent=lanes)


def _with_digits(layout: FragmentLayout, dim: int, digits: Sequence[Digit]) -> FragmentLayout:
    rest = layout.without(dim)
    return replace(
        rest,
        shape=(*rest.shape[:dim], math.prod(d.extent for d in digits), *rest.shape[dim + 1 :]),
        digits=(*rest.digits[:dim], tuple(digits), *rest.digits[dim + 1 :]),
    )
