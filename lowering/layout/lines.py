"""How the threads that share a line of a tile can combine it: by shuffles, then by memory."""

import math
from dataclasses import dataclass, replace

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
        rank = len(self.partials.shape)
        return self.partials.project([None if d == self.dim else d for d in range(rank)])

    def stay_in_warps(self, out: FragmentLayout) -> bool:
        """Whether shuffles alone leave the results where `out` wants them."""
        return self.parts == 1 and self.results.squeezed().merged() == out.squeezed().merged()

    def warps(self, out: FragmentLayout) -> range:
        """Those that must meet to bring the results to `out`."""
        both = self.partials.holders, out.holders
        return warps_of(range(min(r.start for r in both), max(r.stop for r in both)))


def warps_of(threads: range) -> range:
    return range(threads.start // WARP, ceildiv(threads.stop, WARP))


def lines_of(layout: FragmentLayout, dim: int) -> Lines:
    masks: list[int] = []
    apart: list[Digit] = []
    for digit in layout.lane_digits(dim):
        in_step = layout.holders.start % WARP == 0 and WARP % digit.stride == 0
        lanes = math.gcd(digit.extent, WARP // digit.stride) if in_step else 1
        masks += [digit.stride << bit for bit in range(lanes.bit_length() - 1)]
        apart.append(Digit(digit.extent // lanes, digit.stride * lanes, in_thread=True))
    rest = layout.project([None if d == dim else d for d in range(len(layout.shape))])
    partials = replace(
        rest,
        shape=(*rest.shape[:dim], math.prod(d.extent for d in apart), *rest.shape[dim + 1 :]),
        digits=(*rest.digits[:dim], tuple(apart), *rest.digits[dim + 1 :]),
    )
    return Lines(dim, tuple(masks), partials)
