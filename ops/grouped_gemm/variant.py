"""What is compiled into a grouped kernel, and the sizes that its programs and plans agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

# How much of K one step of a loop takes.
STEP = 64
# The numbers that a list of tiles holds for each.
ENTRY = 3


@dataclass(frozen=True)
class Variant:
    """`ragged` is what the offsets divide: the rows of `a` and the result, or K."""

    ragged: Literal["rows", "depth"]
    dtype: str
    transpose_b: bool
    aligned_output: bool


def most_tiles(rows: Any, groups: Any, tile: int, least: Callable[[Any, Any], Any] = min) -> Any:
    """Each group may end in a partial tile, and so may the rows that are in none."""
    return least(rows, (rows + (groups + 1) * (tile - 1)) // tile)
