"""Why a kernel has the schedule that it has."""

from dataclasses import dataclass

from torch_tilescale.lowering.schedule.ranking import Estimate, Rejected
from torch_tilescale.lowering.schedule.timeline import Bar


@dataclass(frozen=True)
class Rival:
    summary: str
    estimate: Estimate
    reason: str


@dataclass(frozen=True)
class Choice:
    """`bars` is the simulated timeline. `rivals` fit and lost; `rejected` did not fit."""

    summary: str
    estimate: Estimate
    bars: tuple[Bar, ...]
    rivals: tuple[Rival, ...] = ()
    rejected: tuple[Rejected, ...] = ()


def why_lost(rival: Estimate, winner: Estimate) -> str:
    excess = rival.microseconds / winner.microseconds - 1
    if excess < 0:
        return f"its lead of {-excess:.1%} at these sizes is not worth building another kernel"
    if excess == 0:
        return "it ties, and the simpler schedule is listed first"
    return f"it is {excess:.1%} slower, limited by {rival.limit}"
