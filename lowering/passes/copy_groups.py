"""The pipelines of a lone role on the portable path: groups of cp.async, and no mbarrier.

A commit closes a group and a wait counts groups. `synchronize` then places the barriers that make
one thread's copies visible to the others, and that keep a slot from being filled while it is read.
"""

from collections.abc import Sequence

from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import assign, do
from torch_tilescale.lowering.ir.nodes import Access, Block, Body, Role, Stmt
from torch_tilescale.lowering.ir.scalar import Expr, tirx
from torch_tilescale.lowering.passes.handshakes import Handshakes
from torch_tilescale.lowering.schedule.model import WSSync, WSSyncKind
from torch_tilescale.lowering.schedule.plan import Plan, Side, Step, flatten


class CopyGroups(Handshakes):
    def __init__(self, plan: Plan, role: Role) -> None:
        super().__init__(plan, role)
        root = plan.steps[role.name]
        lists = [root, *(step.body for step in flatten(root) if step.body)]
        self._lists = {step: steps for steps in lists for step in steps}

    def slot(self, side: Side) -> Expr:
        alone = self._plan.pipelines[side.pipeline].depth == 1
        return scalar.const(0) if alone else self._positions[side, False].load(0)

    def signalled(self, side: Side) -> None:
        return None

    def advance(self, side: Side, trailing: bool = False) -> Stmt:
        slot, last = self.slot(side), self._plan.pipelines[side.pipeline].depth - 1
        following = tirx.Select(scalar.equals(slot, last), scalar.const(0), slot + 1)
        return assign(self._positions[side, trailing], following)

    def idle(self, sync: WSSync) -> Body:
        """An empty group, so that every step of a loop has the same number."""
        return (do("cp_async_commit"),) * (sync.kind is WSSyncKind.PRODUCER_COMMIT)

    def sync(self, step: Step, sync: WSSync) -> Body:
        buffers = self._plan.pipelines[sync.pipeline].buffers
        side = Side(sync.pipeline, sync.kind.produces)
        if sync.kind is WSSyncKind.PRODUCER_ACQUIRE:
            return (Block((), tuple(Access(b, True, "apart", as_producer=True) for b in buffers)),)
        if sync.kind is WSSyncKind.CONSUMER_WAIT:
            wait = do(f"cp_async_wait<{_newer_groups(self._lists[step], step, sync.pipeline)}>")
            return (Block((wait,), tuple(Access(b, True, "noted") for b in buffers)),)
        moves = [self.advance(side)] * (not sync.delay)
        handed = Block(self.idle(sync), self._handed(side), step.lag)
        if side.produces:
            return handed, *moves
        read = tuple(Access(b, False, "noted", as_producer=True) for b in buffers)
        return handed, Block((), read), *moves


def _newer_groups(steps: Sequence[Step], wait: Step, pipeline: str) -> int:
    """How many groups are sure to have been committed after the one that this wait needs."""
    commits = {
        step: step.entry.pipeline
        for step in flatten(steps)
        if isinstance(step.entry, WSSync) and step.entry.kind is WSSyncKind.PRODUCER_COMMIT
    }
    own = [step for step, name in commits.items() if name == pipeline]
    if len(own) != 1 or own[0] not in steps:
        return 0
    first, last = (own[0].lag, steps.index(own[0])), (wait.lag, steps.index(wait))
    return sum(
        first < (time, place) < last
        for time in range(wait.lag + 1)
        for place, step in enumerate(steps)
        if step in commits
    )
