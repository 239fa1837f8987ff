"""When each buffer holds something that a role still needs."""

from collections.abc import Sequence

from torch_tilescale.lowering.schedule.plan import Step, flatten, touched, users_of


def lifetimes(steps: Sequence[Step]) -> dict[str, tuple[int, int]]:
    """The first and last position in `flatten(steps)` at which each buffer is live."""
    flat = list(flatten(steps))
    live: dict[str, tuple[int, int]] = {}
    for position, step in enumerate(flat):
        for buffer in touched(step):
            live[buffer] = (live.get(buffer, (position,))[0], position)
    for start, step in reversed(list(enumerate(flat))):
        inner = list(flatten(step.body or ()))
        end = start + len(inner)
        for buffer in {name for s in inner for name in touched(s)} | touched(step):
            first, last = live[buffer]
            users = users_of(buffer, step.body or ())
            fresh = bool(users and users[0].node and buffer in users[0].node.overwrites)
            if len(users) == 1 and users[0].body is not None:  # It may live within one inner step.
                fresh = fresh or first > flat.index(users[0])
            # Anything that crosses an iteration's end is live all round the loop.
            if not (start < first and last <= end and fresh and len({s.lag for s in users}) == 1):
                live[buffer] = (min(first, start), max(last, end))
    return live
