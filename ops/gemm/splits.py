"""When the blocks of a cluster should share a tile's K among them.

A block pulls only a small part of the memory's bandwidth, whatever it has in flight. So a result of
few tiles is read at full speed only if each tile has several blocks.
"""

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.machine import H100, PORTABLE_CLUSTER, WGMMA_ROWS
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.gemm import speed
from torch_tilescale.ops.gemm.problem import FusedVariant, Problem
from torch_tilescale.ops.gemm.tiles import SKINNY, Tile, fits, tile_count, tiles_for

_MOST_ROWS = 128
_HEIGHTS = (SKINNY.m, 2 * SKINNY.m, WGMMA_ROWS)
_SPLITS = (2, 4, PORTABLE_CLUSTER)
_FEWEST_STEPS = 2
# A cluster lies within one group of multiprocessors, so those larger than a pair leave some unused.
_CLUSTERED_MULTIPROCESSORS = 120
# Starting as a cluster, and the reduction's two exchanges, each taken to cost as much.
_SPLIT_MICROSECONDS = 2 * H100.cluster_latency / H100.cycles_per_microsecond
# No split has been timed, so it must promise a clear gain: some microseconds where the GPU would be
# mostly idle, and otherwise a share of the whole time.
_MOSTLY_IDLE_BLOCKS = H100.multiprocessors // 3
_CLEAR_MICROSECONDS, _CLEAR_SHARE = 1.5, 0.25


def rival_tiles(problem: Problem) -> tuple[Tile, ...]:
    """The lowest tile that holds the rows, whole and in each split that K is long enough for."""
    heights = [m for m in _HEIGHTS if _has_room(problem, SKINNY._replace(m=m, splits=2))]
    if problem.m > _MOST_ROWS or problem.machine.is_portable or not heights:
        return ()
    whole = SKINNY._replace(m=next((m for m in heights if m >= problem.m), heights[-1]))
    most = ceildiv(problem.k, whole.k) // _FEWEST_STEPS
    split = [whole._replace(splits=splits) for splits in _SPLITS if splits <= most]
    return (whole, *split) if split else ()


def default_split(problem: Problem) -> Tile | None:
    """The widest split whose blocks all run at once, if it is clearly faster than none."""
    at_once = [tile for tile in rival_tiles(problem)[1:] if _runs_at_once(problem, tile)]
    if not at_once:
        return None
    unsplit = min(tiles_for(problem), key=lambda tile: _microseconds(problem, tile))
    time = _microseconds(problem, unsplit)
    is_idle = tile_count(problem, unsplit) <= _MOSTLY_IDLE_BLOCKS
    clear = max(_CLEAR_MICROSECONDS, 0 if is_idle else _CLEAR_SHARE * time)
    return at_once[-1] if time - _microseconds(problem, at_once[-1]) >= clear else None


def _has_room(problem: Problem, tile: Tile) -> bool:
    return not isinstance(problem.variant, FusedVariant) or fits(problem.variant, tile)


def _runs_at_once(problem: Problem, tile: Tile) -> bool:
    room = H100.multiprocessors if tile.splits == 2 else _CLUSTERED_MULTIPROCESSORS
    return tile_count(problem, tile) * tile.splits <= room


def _microseconds(problem: Problem, tile: Tile) -> float:
    """The busiest block's loads, or the whole GPU's from memory, whichever take longer."""
    variant, width = problem.variant, BYTES[problem.variant.dtype]
    products = variant.products if isinstance(variant, FusedVariant) else 1
    loaded = (tile.m + products * tile.n) * tile.k * width
    step = max(loaded / (H100.l2_bandwidth * H100.cycles_per_microsecond), speed.least_step(tile))
    rounds = ceildiv(tile_count(problem, tile) * tile.splits, H100.multiprocessors)
    busiest = rounds * ceildiv(problem.k, tile.k * tile.splits) * step
    weights = problem.batch * products * (problem.n + sum(problem.more_n)) * problem.k * width
    streaming = max(busiest, weights / speed.MEMORY_BYTES)
    return speed.OUR_START + streaming + _SPLIT_MICROSECONDS * (tile.splits > 1)
