"""Unrolls a role's steps for given trip counts, in the order that its code runs them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch_tilescale.lowering.schedule.plan import Step

Iteration = tuple[int, ...]
# A nested scope may have several counts, which the iterations around it take in rotation.
Trips = Mapping[str, int | tuple[int, ...]]


class Event(NamedTuple):
    """One run of a step. For a scope's step, it is one look at the scope's guards or limits.

    `versions` maps each rotated buffer to the iteration that owns the version in use.
    """

    step: Step
    iteration: Iteration
    versions: Mapping[str, Iteration]


def trips_of(scope: str, trips: Trips, outer: Iteration) -> int:
    counts = trips[scope]
    return counts if isinstance(counts, int) else counts[sum(outer) % len(counts)]


def unroll(
    steps: Sequence[Step],
    trips: Trips,
    iteration: Iteration = (),
    versions: Mapping[str, Iteration] | None = None,
) -> Iterator[Event]:
    versions = versions or {}
    for step in steps:
        yield Event(step, iteration, versions)
        if step.body is None:
            continue
        assert step.node
        count = trips_of(step.node.id, trips, iteration)
        for now in range(count + max((inner.lag for inner in step.body), default=0) + 1):
            if step.node.kind == "while" and 0 < now <= count:
                yield Event(step, (*iteration, now), versions)
            for inner in step.body:
                if 0 <= now - inner.lag < count:
                    at = (*iteration, now - inner.lag)
                    owned = {**versions, **dict.fromkeys(step.rotated, at)}
                    yield from unroll([inner], trips, at, owned)
