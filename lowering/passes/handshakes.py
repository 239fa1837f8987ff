"""The barrier traffic behind one role's pipelines and turns."""

from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import assign, do, elected, registers, repeat, value_of, when
from torch_tilescale.lowering.ir.nodes import Access, Block, Body, Buffer, Declare, Role, Stmt
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.machine import WARP, WARPGROUP_WARPS
from torch_tilescale.lowering.schedule.budgets import barrier_ids
from torch_tilescale.lowering.schedule.model import WSSync
from torch_tilescale.lowering.schedule.plan import Plan, Side, Step, flatten
from torch_tilescale.lowering.schedule.shared_memory import barrier_name


def barriers(plan: Plan, pipeline: str, full: bool) -> Buffer:
    depth = scalar.const(plan.pipelines[pipeline].depth)
    return Buffer(barrier_name(pipeline, full), "uint64", (depth,), "shared")


def _has_cp_async(plan: Plan, pipeline: str) -> bool:
    return any(node.kind == "cp_async_load" for node in plan.users(Side(pipeline, produces=True)))


def arrivals(plan: Plan, pipeline: str, full: bool) -> int:
    """Every warp that waits also arrives, so that none can fall a lap behind the ring."""
    role = plan.role_of[Side(pipeline, produces=full)]
    if not full:
        return role.team_warps * (plan.schedule.grid.cluster if plan.spans_cluster(pipeline) else 1)
    if plan.is_solo(role.name):
        return 1
    return role.team_warps * (1 + WARP * _has_cp_async(plan, pipeline))


class Handshakes:
    """A role keeps its position in each ring, and a second one where releases trail behind."""

    def __init__(self, plan: Plan, role: Role) -> None:
        self._plan, self._role, self._solo = plan, role, plan.is_solo(role.name)
        self._positions: dict[tuple[Side, bool], Buffer] = {}
        for step in flatten(plan.steps[role.name]):
            if isinstance(sync := step.entry, WSSync):
                name = "released" if sync.delay else "filling" if sync.kind.produces else "reading"
                key = Side(sync.pipeline, sync.kind.produces), bool(sync.delay)
                self._positions[key] = registers(f"{sync.pipeline}.{name}")
        self._takers = plan.turn_takers(role.name)
        teams = plan.roles[role.name].teams
        self._taker = role.team if teams > 1 else role.warp // WARPGROUP_WARPS

    @property
    def buffers(self) -> list[Buffer]:
        return list(self._positions.values())

    def _ring(self, function: str, side: Side, *args: Expr, trailing: bool = False) -> Expr:
        depth = self._plan.pipelines[side.pipeline].depth
        return value_of(f"ring_{function}<{depth}>", self._positions[side, trailing].load(0), *args)

    def slot(self, side: Side) -> Expr:
        return self._ring("slot", side)

    def barrier(self, side: Side, full: bool, trailing: bool = False) -> Expr:
        slot = self._ring("slot", side, trailing=trailing)
        return barriers(self._plan, side.pipeline, full).address(slot)

    def signalled(self, side: Side) -> Expr | None:
        """The barrier that a producer's asynchronous loads signal."""
        return self.barrier(side, full=True)

    def advance(self, side: Side, trailing: bool = False) -> Stmt:
        return assign(self._positions[side, trailing], self._ring("next", side, trailing=trailing))

    def skip(self, pipeline: str, spans: Expr) -> Body:
        """Pass over spans that another team takes."""
        return tuple(
            assign(position, self._ring("skip", side, spans, trailing=trailing))
            for (side, trailing), position in self._positions.items()
            if side.pipeline == pipeline
        )

    def start(self) -> Body:
        body: list[Stmt] = []
        for position in self.buffers:
            body += Declare(position), assign(position, 0)
        if self._takers > 1:
            body += when(scalar.equals(self._taker, self._takers - 1), [self.turn(takes=False)])
        return tuple(body)

    def finish(self, next_taker: Expr) -> Body:
        """Leave no arrival outstanding: a peer must not signal a block that has exited."""
        body: list[Stmt] = []
        for side, _ in self._positions:
            if side.produces and self._plan.spans_cluster(side.pipeline):
                body += self._drain(side)
        if any(s.produces and _has_cp_async(self._plan, s.pipeline) for s, _ in self._positions):
            body.append(do("cp_async_wait_all"))  # The thread's own copies must not outlive it.
        if self._takers > 1:
            body += when(scalar.equals(self._taker, next_taker), [self.turn(takes=True)])
        return tuple(body)

    def _drain(self, side: Side) -> Body:
        depth = self._plan.pipelines[side.pipeline].depth
        return repeat(depth, lambda _: [*self._open(side), self.advance(side)])

    def turn(self, takes: bool) -> Stmt:
        """Each taker waits on a barrier of its own, at which the one before it arrives."""
        role = self._plan.roles[self._role.name]
        first = barrier_ids(self._plan, self._plan.outline.machine)[role.name, "turn"]
        barrier = f"NamedBarrier<{2 * role.warps // self._takers * WARP}>"
        if takes:
            return do(f"{barrier}::sync", first + self._taker)
        return do(f"{barrier}::arrive", first + (self._taker + 1) % self._takers)

    def _open(self, side: Side) -> Body:
        # A fresh ring is empty, so a producer's first lap passes at once.
        phase = self._ring("phase", side) ^ 1 if side.produces else self._ring("phase", side)
        wait = do("wait", self.barrier(side, full=not side.produces), phase)
        if not side.produces and _has_cp_async(self._plan, side.pipeline):
            return wait, do("fence_proxy_async")
        return (wait,)

    def idle(self, sync: WSSync) -> Body:
        """What stands for the sync in the steps of a prologue or an epilogue that skip it."""
        return ()

    def _handed(self, side: Side) -> tuple[Access, ...]:
        return tuple(
            Access(buffer, writes=True, by="handoff", as_producer=side.produces)
            for buffer in self._plan.pipelines[side.pipeline].buffers
        )

    def sync(self, step: Step, sync: WSSync) -> Body:
        side = Side(sync.pipeline, sync.kind.produces)
        if sync.kind.opens:
            return self._open(side)
        trailing = bool(sync.delay)
        signal = self._signal(side, self.barrier(side, full=side.produces, trailing=trailing))
        moves = [self.advance(side, trailing)]
        if not trailing and (side, True) in self._positions:
            moves.append(self.advance(side, trailing=True))  # Another loop delays its releases.
        return Block(signal, self._handed(side), step.lag), *moves

    def _signal(self, side: Side, barrier: Expr) -> Body:
        plan = self._plan
        if self._solo:
            return (do("arrive", barrier),)
        body: list[Stmt] = []
        asynchronous = ("gemm", "tma_load", "cp_async_load") if side.produces else ("gemm",)
        if any(node.kind not in asynchronous for node in plan.users(side)):
            body.append(do("fence_proxy_async"))  # The other side may use TMA or wgmma.
        if side.produces and _has_cp_async(plan, side.pipeline):
            body.append(do("cp_async_arrive", barrier))
        body.append(do("sync_warp"))
        if not side.produces and plan.spans_cluster(side.pipeline):
            lane = self._role.thread % WARP
            return (
                *body,
                *when(lane < plan.schedule.grid.cluster, [do("arrive_remote", barrier, lane)]),
            )
        return (*body, *when(elected(), [do("arrive", barrier)]))
