"""What a benchmark is made of, and what it gives."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    """One figure of ours, and its peers' from the same run. Less is better.

    `taken` and `left` count the matrix products that ran on our kernels and on torch's.
    """

    case: str
    unit: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)
    taken: int | None = None
    left: int | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """The best peer's figure over ours, unless none of our kernels ran."""
        if not self.peers or self.taken == 0:
            return None
        return min(self.peers.values()) / self.ours


Cases = dict[str, Callable[[str], Iterable[Result]]]
"""Measurements by name. Each is called with its name."""


@dataclass(frozen=True)
class Group:
    name: str
    results: Sequence[Result]
    failure: str | None = None

    @property
    def ratios(self) -> list[float]:
        return [result.ratio for result in self.results if result.ratio is not None]

    @property
    def geometric_mean(self) -> float | None:
        return statistics.geometric_mean(self.ratios) if self.ratios else None

    @property
    def minimum(self) -> float | None:
        return min(self.ratios, default=None)
