"""Lists the schedules that fit a program, and takes the one with the best simulated timeline."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch_tilescale.lowering.errors import CompileError, ResourceError, ScheduleError
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.lowering.launch import SharedBlock
from torch_tilescale.lowering.layout.fragment import FragmentLayout
from torch_tilescale.lowering.machine import H100, WARP
from torch_tilescale.lowering.passes.layouts import layouts_for
from torch_tilescale.lowering.passes.outline import outline_of
from torch_tilescale.lowering.passes.resources import register_counts, staged_stores
from torch_tilescale.lowering.schedule.budgets import (
    BASE_REGISTERS,
    barrier_ids,
    check_registers,
    peak_registers,
)
from torch_tilescale.lowering.schedule.drafts import Draft, drafts
from torch_tilescale.lowering.schedule.model import WSGrid
from torch_tilescale.lowering.schedule.plan import Plan
from torch_tilescale.lowering.schedule.ranking import Candidate, Options, Rejected
from torch_tilescale.lowering.schedule.replay import replay
from torch_tilescale.lowering.schedule.resolve import resolve
from torch_tilescale.lowering.schedule.shared_memory import plan_shared
from torch_tilescale.lowering.schedule.verify import check_grid, check_rules

_MAX_DEPTH = 8
_STORE_DEPTHS = (4, 2, 1)
# About 66 pairs of blocks run at once, and a square of them shares the most.
_PANEL_TILES = 16
_CLUSTER = 2


def list_options(program: Program, specialize: bool = True) -> Options:
    """Every candidate is free of races and deadlocks, and fits a block."""
    return _Lister(program).options(specialize)


class _Lister:
    def __init__(self, program: Program) -> None:
        self._program, self._outline = program, outline_of(program)
        self._layouts: dict[int, Mapping[str, FragmentLayout] | CompileError] = {}
        self._candidates: list[Candidate] = []

    def options(self, specialize: bool) -> Options:
        rejected, errors = [], []
        for draft in drafts(self._outline, specialize):
            try:
                self._add(draft)
            except CompileError as error:
                rejected.append(Rejected(draft.describe(), error.problem))
                errors.append((draft, error))
        if not self._candidates:
            # The plainest draft with the program's own thread count tells the user most.
            asked = self._outline.threads // WARP
            raise min(
                errors,
                key=lambda e: (e[0].warps != asked, len(e[0].feeds.feeds) > 0, e[0].specialized),
            )[1]
        return Options(self._outline, tuple(self._candidates), tuple(rejected))

    def _consumer_layouts(self, warps: int) -> Mapping[str, FragmentLayout]:
        if warps not in self._layouts:
            operations = [node.id for node in self._outline.root.body]
            try:
                self._layouts[warps] = layouts_for(self._program, operations, warps * WARP)
            except CompileError as error:
                self._layouts[warps] = error
        if isinstance(found := self._layouts[warps], CompileError):
            raise found
        return found

    def _plan(self, draft: Draft, depth: int, store_depth: int, persistent: bool) -> Plan:
        return resolve(
            self._outline, draft.schedule(depth, store_depth, WSGrid(persistent=persistent), H100)
        )

    def _add(self, draft: Draft) -> None:
        layouts = self._consumer_layouts(draft.warps)
        sizes = register_counts(self._program, layouts)
        plan = self._plan(draft, 2, 1, draft.specialized)
        check_rules(plan)
        try:
            check_registers(plan, dict.fromkeys(plan.roles, sizes), H100)
        except ResourceError:
            if draft.lean_producer or not draft.specialized:
                raise
            return self._add(replace(draft, lean_producer=True))
        barrier_ids(plan, H100)
        staged = staged_stores(
            self._program, [n.id for n in plan.operations(draft.consumer)], layouts
        )
        registers = sum(peak_registers(plan, draft.consumer, sizes).values()) + 2 * BASE_REGISTERS
        fitting = [
            pair
            for persistent in self._persistence(draft)
            for pair in self._deepest(draft, staged, persistent)
        ]
        for plan, blocks in fitting:
            self._add_grids(draft, plan, _resident(plan, blocks, registers))

    def _persistence(self, draft: Draft) -> list[bool]:
        """Only a producer gains by running on into the next tile."""
        return [True] if draft.specialized else [False]

    def _deepest(
        self, draft: Draft, staged: set[str], persistent: bool
    ) -> Iterator[tuple[Plan, tuple[SharedBlock, ...]]]:
        """Each way to split shared memory between rings and staging that no other beats on both."""
        storage, feeds = self._outline.storage, draft.feeds.feeds
        stage_bytes = min(
            (sum(storage[b].bytes for b in feed.buffers) for feed in feeds),
            default=H100.shared_bytes,
        )
        largest = max(
            (
                sum(storage[b].bytes for b in f.buffers)
                for f in feeds
                if f.scope.id != self._outline.root.id
            ),
            default=stage_bytes,
        )
        most = max(min(_MAX_DEPTH, H100.shared_bytes // largest), 1)
        best, error = None, None
        for store_depth in _STORE_DEPTHS if staged else _STORE_DEPTHS[1:2]:
            for depth in range(most, 0, -1):
                schedule = draft.schedule(depth, store_depth, WSGrid(persistent=persistent), H100)
                depths = [pipeline.depth for pipeline in schedule.pipelines]
                if best is not None and depths <= best:
                    break
                plan = resolve(self._outline, schedule)
                try:
                    blocks = plan_shared(
                        plan, {**dict.fromkeys(plan.roles, set()), draft.consumer: staged}, H100
                    )
                except ResourceError as too_large:
                    error = too_large
                    continue
                best = depths
                yield plan, blocks
                break
        if best is None and error:
            raise error

    def _add_grids(self, draft: Draft, plan: Plan, resident: int) -> None:
        schedule, core = plan.schedule, len(self._candidates)
        check_rules(plan)
        replay(plan)
        loads = [
            node for node in self._outline.root.walk() if node.work.load_bytes and not node.is_loop
        ]
        reused = [
            axis
            for axis in range(min(len(self._outline.grid), 2))
            if any(axis not in n.axes for n in loads)
        ]
        depth = max((pipeline.depth for pipeline in schedule.pipelines), default=0)
        summary = (
            f"{draft.describe()}, "
            + (f"depth {depth}" if depth else "no pipeline")
            + f", store depth {schedule.store_depth}"
        )
        for cluster, axis in [(1, 0), *((_CLUSTER, axis) for axis in reused if draft.specialized)]:
            panel = _PANEL_TILES // (cluster if axis == 0 else 1) if len(reused) == 2 else 0
            grid = replace(schedule.grid, panel=panel, cluster=cluster, cluster_axis=axis)
            ordered = replace(plan, schedule=replace(schedule, grid=grid))
            try:
                check_grid(ordered)
            except ScheduleError:
                continue
            text = summary + (f", cluster of {cluster} along axis {axis}" if cluster > 1 else "")
            self._candidates.append(Candidate(text, ordered.schedule, resident, core))


def _resident(plan: Plan, blocks: tuple[SharedBlock, ...], registers: int) -> int:
    warps = plan.schedule.num_warps
    shared = max((block.offset + block.size for block in blocks), default=1)
    limits = (
        H100.shared_bytes // shared,
        H100.resident_warps // warps,
        H100.registers // (warps * WARP * registers),
    )
    return max(min(limits), 1)
