"""How a row is spread over threads and blocks, and the rule that decides it."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.lowering.machine import H100, PORTABLE_CLUSTER, WARP
from torch_tilescale.lowering.sizes import ceildiv

_LEAST_THREADS = 128
# With this many 16-byte runs side by side, a warp's accesses fill whole cache lines.
_RUNS_IN_LINE = 8
# Each row that a thread works on has its own statistics, and its own shuffles.
_MOST_ROWS_A_THREAD = 4
_WORKING_REGISTERS = 24
# A block's share of a weight's gradient is written and read again, so it must stand for many rows.
_LEAST_ROWS_A_SHARE = 8
# Clusters of more than two blocks leave the odd multiprocessors of each group idle.
_CLUSTERED_MULTIPROCESSORS = 120


@dataclass(frozen=True)
class Tiling:
    """`lanes` threads share a row of the tile, and each holds `parts` runs of `vector` elements.

    The `cluster` blocks that share a row hold all of it, unless the kernel `streams` it through
    them. With `shifted`, a tile starts on the 16-byte boundary at or before its row's start. With
    `across`, neighbouring threads take neighbouring rows, not neighbouring runs.
    """

    threads: int
    rows: int
    lanes: int
    parts: int
    vector: int
    cluster: int = 1
    streams: bool = False
    shifted: bool = False
    across: bool = False
    resident: int = 1  # Blocks on one multiprocessor, which limits each thread's registers.
    ahead: bool = False  # Whether a program that walks down the rows loads the next ones early.

    @property
    def unit(self) -> int:
        """What the width is known to be a multiple of."""
        return 1 if self.shifted else self.vector

    @property
    def columns(self) -> int:
        return self.lanes * self.parts * self.vector

    def place(self, row: int, column: int) -> tuple[int, int]:
        """The thread and the register that hold an element of the tile."""
        side_by_side, run = self.threads // self.lanes, column // self.vector
        seat, lane = row % side_by_side, run % self.lanes
        thread = lane * side_by_side + seat if self.across else seat * self.lanes + lane
        part = row // side_by_side * self.parts + run // self.lanes
        return thread, part * self.vector + column % self.vector


@dataclass(frozen=True)
class Access:
    """How memory is best read: `vector` elements at once, or `across` this many rows at once."""

    element_bytes: int  # Of the widest type among the matrices.
    vector: int = 1
    shifted: bool = False
    across: int = 1


@dataclass(frozen=True)
class _Appetite:
    """What a program asks of a thread. It takes `usual` elements, or up to `most` where that saves
    blocks. For each it keeps `floats` in float32, and `copies` in the tensors' own type."""

    usual: int
    most: int
    floats: float
    copies: float = 0
    most_lanes: int = 256
    most_blocks: int = PORTABLE_CLUSTER
    steps: int = 1  # How many tiles of a row a block takes before another block joins it.


_APPETITES = {
    "softmax.forward": _Appetite(32, 64, floats=1),
    "softmax.backward": _Appetite(32, 64, floats=0, copies=2),
    "loss.reduce": _Appetite(32, 32, floats=1, steps=4),
    "loss.forward": _Appetite(32, 32, floats=1, steps=4),
    "loss.backward": _Appetite(32, 32, floats=1, most_lanes=128, most_blocks=1),
    "norm.forward": _Appetite(32, 64, floats=1, copies=0.5),
    "norm_backward.row_sums": _Appetite(16, 16, floats=0, copies=3, steps=4),
    "norm_backward.gradients": _Appetite(16, 16, floats=5, copies=2),
}


def choose(program: str, access: Access, width: int) -> Tiling:
    """Widths fall into two classes for each doubling. The count of rows plays no part."""
    if program == "loss.total":
        return Tiling(512, 1, 512, parts=8, vector=1, cluster=PORTABLE_CLUSTER)
    if program == "norm_backward.column_sums":  # The narrower the rows, the more shares there are.
        lanes = min(_power_of_two(ceildiv(1 << 17, max(width, 1))), WARP)
        return Tiling(256, 256 // lanes, lanes, parts=8, vector=1, across=True, resident=4)
    tiling = _spread(_APPETITES[program], access, width)
    if program == "norm_backward.gradients":
        return replace(tiling, cluster=1 if tiling.streams else tiling.cluster, ahead=True)
    return tiling


def _spread(appetite: _Appetite, access: Access, width: int) -> Tiling:
    vector, across = access.vector, access.across
    runs = max(ceildiv(width + (vector - 1) * access.shifted, vector), 2)
    usual, most = appetite.usual // vector, appetite.most // vector
    lanes = min(_power_of_two(ceildiv(runs, usual)), appetite.most_lanes // across)
    if across == 1:
        lanes = max(lanes, min(_power_of_two(runs), WARP if vector == 1 else _RUNS_IN_LINE))
    cluster = min(_power_of_two(ceildiv(runs, lanes * most * appetite.steps)), appetite.most_blocks)
    streams = runs > cluster * lanes * most
    parts = usual if streams else _size_class(ceildiv(runs, lanes * cluster))
    threads = max(lanes * across, _LEAST_THREADS)
    rows = threads // lanes * max(min(usual // parts, _MOST_ROWS_A_THREAD), 1)
    if access.shifted:  # Each row has a shift of its own.
        threads, rows = lanes, 1
    held = rows * lanes * parts * vector // threads
    each = appetite.floats + appetite.copies * access.element_bytes / 4
    room = min(int(H100.registers / (held * each + _WORKING_REGISTERS)), H100.resident_warps * WARP)
    resident = max(room // threads, 1)
    return Tiling(
        threads, rows, lanes, parts, vector, cluster, streams, access.shifted, across > 1, resident
    )


class NormBackward(NamedTuple):
    two_passes: bool
    shares: int  # How many clusters divide the rows between them.


@functools.lru_cache(maxsize=1024)
def plan_norm_backward(element_bytes: int, count: int, width: int) -> NormBackward:
    """It depends on the sizes alone, not on the card, so the sums' order is always the same."""
    vector = ALIGNMENT // element_bytes
    access = Access(element_bytes, 1 if width % vector else vector)
    tiling = choose("norm_backward.gradients", access, width)
    places = _CLUSTERED_MULTIPROCESSORS if tiling.cluster > 2 else H100.multiprocessors
    side_by_side = ceildiv(width, tiling.columns) if tiling.streams else tiling.cluster
    at_once = max(places * tiling.resident // side_by_side, 1)
    worthwhile = ceildiv(count, max(tiling.rows, _LEAST_ROWS_A_SHARE))
    return NormBackward(tiling.streams, min(at_once, worthwhile))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _size_class(least: int) -> int:
    above = _power_of_two(least)
    return above * 3 // 4 if above * 3 // 4 >= least else above
