"""Loops in which each block strides through the tiles of a larger grid."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch_tilescale.language import maths, values
from torch_tilescale.language.blocks import Index, index_names
from torch_tilescale.language.buffers import Variable
from torch_tilescale.language.builder import current, mistake
from torch_tilescale.language.loops import Loop, serial
from torch_tilescale.language.values import Value, to_index


def _kept(name: str, number: Index, least: int = 0) -> Any:
    kept = values.plain(Value(to_index(number)).held(name))
    if isinstance(kept, int) and kept < least:
        raise mistake(f"{name} is {kept}; it must be at least {least}.")
    return kept


def _in_strips(tile: Any, domain: Sequence[Any], width: Any) -> tuple[Any, ...]:
    """Strips run across all but the last axis, and are `width` wide along it, or what is left."""
    *outer, last = (maths.max(extent, 1) for extent in domain)
    strip, offset = tile // (math.prod(outer) * width), tile % (math.prod(outer) * width)
    even = isinstance(last, int) and isinstance(width, int) and last % width == 0
    used = width if even else maths.clamp(last - strip * width, 1, width)
    row = offset // used
    rows = (row // math.prod(outer[n + 1 :]) % extent for n, extent in enumerate(outer))
    return (*rows, strip * width + offset % used)


class Persistent(Loop):
    """The coordinates of tiles `index`, `index + wave_size` and so on, of a grid `domain`."""

    def __init__(
        self, domain: Sequence[Index], wave_size: Index, index: Index, group_size: Index = 8
    ) -> None:
        if not isinstance(domain, Sequence) or not domain:
            raise mistake(f"domain is {domain!r}; it must be a list of the grid's extents.")
        self._domain = [_kept("extent", extent) for extent in domain]
        self._wave_size, self._index = _kept("wave_size", wave_size, 1), _kept("index", index)
        self._group_size = _kept("group_size", group_size, 1)

    def trace(self, hints: Sequence[str]) -> Iterator[Any]:
        names = index_names(hints, ["tile"] * len(self._domain))
        waves = maths.ceildiv(math.prod(self._domain) - self._index, self._wave_size)
        for wave in serial(waves).trace(["wave"]):
            tile = wave * self._wave_size + self._index
            found = _in_strips(tile, self._domain, self._group_size)
            at = tuple(value.held(name) for name, value in zip(names, found, strict=True))
            yield at if len(at) > 1 else at[0]


class PersistentTileScheduler:
    """The same striding, for `while scheduler.valid()`. Tiles run down M first if `column_major`,
    in strips `swizzle_size` wide. A worker is `cluster_size` blocks, and `m_idx` then counts
    groups of that many tiles. By default the whole grid is at work."""

    def __init__(
        self,
        num_m_tiles: Index,
        num_n_tiles: Index,
        num_workers: Index | None = None,
        swizzle_size: Index = 1,
        column_major: bool = True,
        cluster_size: Index = 1,
        name: str = "scheduler",
    ) -> None:
        cluster_size = _kept("cluster_size", cluster_size, 1)
        if num_workers is None:
            num_workers = math.prod(map(Value, current().kernel().grid)) // cluster_size
        rows = maths.ceildiv(_kept("num_m_tiles", num_m_tiles), cluster_size)
        self._direction = 1 if column_major else -1
        self._domain = [rows, _kept("num_n_tiles", num_n_tiles)][:: self._direction]
        self._workers = _kept("num_workers", num_workers, 1)
        self._width = _kept("swizzle_size", swizzle_size, 1)
        self._tile = Variable(values.dtype("int32"), None)
        self._tile.declare(f"{name}_tile")
        self._started = False

    def init(self, worker_id: Index) -> None:
        self._tile.store(worker_id)
        self._started = True

    def valid(self) -> Any:
        return self._current() < math.prod(self._domain)

    def next_tile(self) -> None:
        self._tile.store(self._current() + self._workers)

    @property
    def current_iter(self) -> Any:
        return self._current() // self._workers

    @property
    def m_idx(self) -> Any:
        return _in_strips(self._current(), self._domain, self._width)[:: self._direction][0]

    @property
    def n_idx(self) -> Any:
        return _in_strips(self._current(), self._domain, self._width)[:: self._direction][1]

    def _current(self) -> Value:
        if not self._started:
            raise mistake("This scheduler has no tile yet.", "Call its init(worker_id) first.")
        return self._tile.element
