"""Writes out what one role does: its steps, for each of the block's tiles."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.build import assign, registers, when
from torch_tilescale.lowering.ir.nodes import (
    Body,
    Buffer,
    Copy,
    Declare,
    Fill,
    For,
    Gemm,
    If,
    Placed,
    Program,
    Role,
    Stmt,
    While,
)
from torch_tilescale.lowering.ir.scalar import Expr, Var, tirx
from torch_tilescale.lowering.passes.grid import TileOrder
from torch_tilescale.lowering.passes.handshakes import Handshakes
from torch_tilescale.lowering.passes.software_pipeline import Part, SoftwarePipeline
from torch_tilescale.lowering.schedule.model import WSSync, WSTurn
from torch_tilescale.lowering.schedule.plan import Side, Step, flatten, touched


@dataclass(frozen=True)
class _Context:
    """What loop indices and rotated buffers stand for at some point of the unrolled code.
    `clears` tells gemms, by id, when to overwrite their result."""

    values: Mapping[Var, Expr]
    versions: Mapping[str, Buffer] = field(default_factory=dict)
    clears: Mapping[str | None, Expr] = field(default_factory=dict)

    def apply(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Gemm) and stmt.id in self.clears:
            stmt = replace(stmt, clear=tirx.any(stmt.clear, self.clears[stmt.id]))
        return walk.rename(walk.substitute((stmt,), self.values), self.versions)[0]


_Item = tuple[int, Callable[[_Context], Body]]


def _version(buffer: Buffer, age: int) -> Buffer:
    return replace(buffer, name=f"{buffer.name}.ago{age}") if age else buffer


def _operations(body: Body) -> Iterator[tuple[str | None, Stmt]]:
    for operation in body:
        _, stmt = walk.unguard(operation)
        yield stmt.id, operation
        if isinstance(stmt, (For, While)):
            yield from _operations(stmt.body)


class RoleCode:
    """`buffers` collects the registers that the code adds; `originals` says which are versions."""

    def __init__(self, program: Program, role: Role, order: TileOrder) -> None:
        self._program, self._plan, self._role, self._order = program, program.verified, role, order
        self._steps = self._plan.steps[role.name]
        self._teams = self._plan.roles[role.name].teams
        self._handshakes = Handshakes(self._plan, role)
        self._operations = dict(_operations(program.body))
        self.buffers = list(self._handshakes.buffers)
        self.originals: dict[str, str] = {}
        for step in flatten(self._steps):
            for name, (first, last) in step.rotated.items():
                for age in range(1, last - first + 1):
                    self.buffers.append(_version(program.buffers[name], age))
                    self.originals[self.buffers[-1].name] = name

    def body(self) -> Body:
        used = sorted({name for step in flatten(self._steps) for name in touched(step)})
        private = [
            self._program.buffers[name] for name in used if self._plan.outline.is_private(name)
        ]
        private += [buffer for buffer in self.buffers if buffer.name in self.originals]
        context = _Context({self._program.thread: self._role.thread})
        work = (
            *map(Declare, private),
            *(s for _, code in self._items(self._steps) for s in code(context)),
        )
        start, owner = self._handshakes.start(), scalar.const(0)
        if self._teams > 1:
            turn = self._variable("tile.owner")
            start, owner = (*start, Declare(turn), assign(turn, 0)), turn.load(0)
            work = (
                If(scalar.equals(owner, self._role.team), work, self._skip(self._steps)),
                assign(turn, scalar.call("int32", "ts::remainder", owner + 1, self._teams)),
            )
        tiles = self._order.for_each_tile(lambda axes: (*axes, *work))
        return (*start, *tiles, *self._handshakes.finish(owner))

    def _variable(self, name: str) -> Buffer:
        self.buffers.append(registers(name))
        return self.buffers[-1]

    def _statement(self, step: Step) -> tuple[list[Expr], Stmt]:
        assert step.node
        return walk.unguard(self._operations[step.node.id])

    def _items(self, steps: Sequence[Step]) -> list[_Item]:
        clears = {fill: loop for loop in steps for fill in self._foldable_clears(steps, loop)}
        handovers = {
            loop: give
            for loop, give in zip(steps, steps[1:], strict=False)
            if _can_give_early(loop, give)
        }
        items: list[_Item] = []
        for step in steps:
            if step.body is not None:
                fills = [fill for fill, loop in clears.items() if loop is step]
                items.append((step.lag, self._scope(step, fills, step in handovers)))
            elif step not in clears and step not in handovers.values():
                items += self._leaf(step)
        return items

    def _leaf(self, step: Step) -> list[_Item]:
        entry, handshakes = step.entry, self._handshakes
        if isinstance(entry, WSTurn):
            return [(step.lag, lambda _: (handshakes.turn(entry.takes),))]
        if not isinstance(entry, WSSync):
            return [(step.lag, lambda context: (self._place(step, context),))]
        signal: _Item = (step.lag, lambda _: handshakes.sync(entry, step.lag))
        move_on = handshakes.advance(Side(entry.pipeline, entry.kind.produces))
        return [(step.lag - entry.delay, lambda _: (move_on,)), signal] if entry.delay else [signal]

    def _place(self, step: Step, context: _Context) -> Placed:
        assert step.node
        plan, slots = self._plan, {}
        for name in sorted(step.node.touches):
            if pipeline := plan.pipeline_of.get(name):
                slots[name] = self._handshakes.slot(
                    next(s for s in step.sides if s.pipeline == pipeline.name)
                )
        filled = [side for side in step.sides if side.produces]
        asynchronous = plan.is_asynchronous(step)
        return Placed(
            self._order.guard_stores((context.apply(self._operations[step.node.id]),)),
            slots,
            produces=tuple(b for side in filled for b in plan.pipelines[side.pipeline].buffers),
            lag=step.lag,
            in_turn=step.in_turn and self._teams == 1,
            barrier=self._handshakes.barrier(filled[0], full=True) if asynchronous else None,
            multicast_rank=self._order.rank
            if asynchronous and plan.is_multicast(step.node)
            else None,
            id=step.node.id,
            where=step.node.where,
        )

    def _foldable_clears(self, steps: Sequence[Step], loop: Step) -> Iterator[Step]:
        """Clears that the loop's first gemm can do for nothing, by overwriting its result."""
        if loop.body is None or loop.node is None or loop.node.kind != "loop" or loop.node.guarded:
            return
        for name in loop.node.writes:
            earlier = [s for s in steps[: steps.index(loop)] if s.node and name in s.node.touches]
            first = next(node for node in loop.node.body if name in node.touches)
            runs_here = any(step.node is first for step in loop.body)
            if (
                earlier
                and earlier[-1].lag == loop.lag
                and first.kind == "gemm"
                and runs_here
                and not first.guarded
            ):
                guards, fill = self._statement(earlier[-1])
                zero = (
                    isinstance(fill, Fill)
                    and isinstance(fill.value, tirx.FloatImm)
                    and fill.value.value == 0
                )
                if (
                    zero
                    and not guards
                    and math.copysign(1, fill.value.value) > 0
                    and name in first.writes
                ):  # type: ignore[attr-defined]
                    yield earlier[-1]

    def _scope(
        self, step: Step, fills: Sequence[Step], gives_turn: bool
    ) -> Callable[[_Context], Body]:
        guards, loop = self._statement(step)
        assert isinstance(loop, (For, While)) and step.node and step.body is not None
        items, buffers = self._items(step.body), self._program.buffers
        cleared = [fill.node.writes[0] for fill in fills if fill.node]
        gemms = [next(n.id for n in step.node.body if name in n.touches) for name in cleared]
        shift = tuple(
            Placed(
                (
                    Copy(
                        _version(buffers[name], age - 1).whole(),
                        _version(buffers[name], age).whole(),
                    ),
                )
            )
            for name, (first, last) in step.rotated.items()
            for age in range(last - first, 0, -1)
        )
        give = (self._handshakes.turn(takes=False),) if gives_turn else ()
        counter = self._variable(f"{step.node.id}.trips") if isinstance(loop, While) else None

        def code(outer: _Context) -> Body:
            def part(lag: int, write: Callable[[_Context], Body]) -> Part:
                versions = dict(outer.versions)
                for name, (first, last) in step.rotated.items():
                    versions[name] = _version(buffers[name], min(max(lag, first), last) - first)
                if isinstance(loop, While):
                    return Part(lag, lambda _: write(replace(outer, versions=versions)))
                clears = {
                    **outer.clears,
                    **dict.fromkeys(gemms, scalar.equals(loop.var, loop.start)),
                }
                return Part(
                    lag, lambda i: write(_Context({**outer.values, loop.var: i}, versions, clears))
                )

            pipeline = SoftwarePipeline([part(*item) for item in items], shift, give)
            header = outer.apply(replace(loop, body=(), id=None))
            if isinstance(header, For):
                body = pipeline.counted(header, tuple(self._place(fill, outer) for fill in fills))
            else:
                assert isinstance(header, While) and counter
                body = pipeline.conditional(header, counter)
            for guard in reversed(guards):
                body = (replace(outer.apply(If(guard, ())), body=body),)  # type: ignore[call-arg]
            return body

        return code

    def _skip(self, steps: Sequence[Step], times: Expr | int = 1) -> Body:
        """Move this team's ring positions past the spans of a tile that another team takes."""
        spans = Counter(
            s.entry.pipeline for s in steps if isinstance(s.entry, WSSync) and s.entry.kind.opens
        )
        body = [
            s
            for name, count in spans.items()
            for s in self._handshakes.skip(name, scalar.lift(times * count))
        ]
        for step in steps:
            if step.body is None or not any(
                isinstance(s.entry, WSSync) for s in flatten(step.body)
            ):
                continue
            guards, loop = self._statement(step)
            assert isinstance(loop, For), "teams cannot skip a loop whose length depends on data"
            if any(inner.body is not None for inner in step.body):
                skipped: Body = (replace(loop, body=self._skip(step.body), id=None),)
            else:
                skipped = self._skip(step.body, tirx.max(loop.stop - loop.start, 0))
            body += when(scalar.all_of(guards), skipped)
        return tuple(body)


def _can_give_early(loop: Step, give: Step) -> bool:
    """The next taker can start as soon as this loop has only releases left to do."""
    if loop.node is None or loop.node.guarded or loop.body is None or give.lag != loop.lag:
        return False
    only_releases = all(
        isinstance(s.entry, WSSync) and s.lag == s.entry.delay for s in loop.body if s.lag
    )
    return isinstance(give.entry, WSTurn) and not give.entry.takes and only_releases
