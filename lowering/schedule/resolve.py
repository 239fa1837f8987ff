"""Checks a schedule's form against a program's outline, and resolves it into a plan."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch_tilescale.lowering.errors import Location, ScheduleError
from torch_tilescale.lowering.schedule.model import (
    Entry,
    WSOpRef,
    WSSchedule,
    WSScope,
    WSSync,
    WSTurn,
)
from torch_tilescale.lowering.schedule.outline import Node, Outline
from torch_tilescale.lowering.schedule.plan import Plan, Side, Step, flatten, touched


def resolve(outline: Outline, schedule: WSSchedule) -> Plan:
    _check_declarations(outline, schedule)
    _check_placement(outline, schedule)
    steps = {
        role.name: _Resolver(outline, schedule, role.name).scope(outline.root, frozenset(), False)
        for role in schedule.roles
    }
    return Plan(outline, schedule, steps)


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _check_declarations(outline: Outline, schedule: WSSchedule) -> None:
    if not schedule.roles:
        raise ScheduleError("A schedule needs at least one role.")
    for kind, names in (
        ("role", [role.name for role in schedule.roles]),
        ("pipeline", [pipeline.name for pipeline in schedule.pipelines]),
        ("scope", [scope.id for scope in schedule.scopes]),
    ):
        if name := _repeated(names):
            raise ScheduleError(f"Two {kind}s are named {name!r}.")
    free_from = 0
    for role in sorted(schedule.roles, key=lambda role: role.warps_lo):
        if role.warps_lo < free_from or role.warps_hi > schedule.num_warps:
            raise ScheduleError(
                f"Role {role.name!r} takes warps {role.warps_lo} to {role.warps_hi}, but only "
                f"{free_from} to {schedule.num_warps} are free."
            )
        free_from = role.warps_hi
    buffers = [buffer for pipeline in schedule.pipelines for buffer in pipeline.buffers]
    for buffer in buffers:
        storage = outline.storage.get(buffer)
        if storage is None or storage.space != "shared":
            raise ScheduleError(
                f"A pipeline holds {buffer}, which is not a shared buffer of this kernel.",
                storage.where if storage else None,
            )
    if buffer := _repeated(buffers) or "":
        raise ScheduleError(f"{buffer} is in a pipeline twice.", outline.storage[buffer].where)


def _check_placement(outline: Outline, schedule: WSSchedule) -> None:
    nodes = {node.id: node for node in outline.root.walk()}
    parents = {child.id: node for node in outline.root.walk() for child in node.body}
    scopes = {scope.id: scope for scope in schedule.scopes}
    roles = {role.name for role in schedule.roles}
    if WSScope.ROOT not in scopes:
        raise ScheduleError("The schedule has no scope for the kernel's body, T.WSScope.ROOT.")
    for role in sorted(roles):
        if not scopes[WSScope.ROOT].bodies.get(role):
            raise ScheduleError(f"Role {role!r} has nothing to do in the root scope.")
    for scope in schedule.scopes:
        node = nodes.get(scope.id)
        if node is None:
            raise ScheduleError(f"The schedule has a scope {scope.id!r}, and the kernel has none.")
        if not node.is_loop or node.unfit_as_scope:
            reason = node.unfit_as_scope or "it is not a serial `for` loop or a `while` loop"
            raise ScheduleError(f"{scope.id!r} cannot be a scope: {reason}.", node.where)
        parent = parents.get(scope.id)
        for role, entries in scope.bodies.items():
            if role not in roles:
                raise ScheduleError(f"Scope {scope.id!r} names an unknown role {role!r}.")
            outer = scopes[parent.id].bodies.get(role, ()) if parent and parent.id in scopes else ()
            if entries and parent and scope.id not in _ids(outer):
                raise ScheduleError(
                    f"Role {role!r} has work in scope {scope.id!r}, but never enters it from "
                    f"{parent.id!r}, which holds it.",
                    node.where,
                )
            _check_references(node, role, _ids(entries), nodes)
    for scope in schedule.scopes:
        placed = {name for entries in scope.bodies.values() for name in _ids(entries)}
        for child in nodes[scope.id].body:
            if child.id not in placed:
                raise _never_placed(child, scope.id)


def _ids(entries: Sequence[Entry]) -> list[str]:
    return [entry.id for entry in entries if isinstance(entry, WSOpRef)]


def _check_references(scope: Node, role: str, ids: list[str], nodes: Mapping[str, Node]) -> None:
    children = {child.id for child in scope.body}
    for name in ids:
        if name not in nodes:
            raise ScheduleError(
                f"Role {role!r} places {name!r}, and the kernel has no operation with that id.",
                scope.where,
                details=f"Scope {scope.id!r} holds {sorted(children)}.",
            )
        if name not in children:
            raise ScheduleError(
                f"Role {role!r} places {name!r} in scope {scope.id!r}, but the kernel does not "
                "have it directly there.",
                nodes[name].where,
            )
    if name := _repeated(ids) or "":
        raise ScheduleError(f"Role {role!r} places {name!r} twice.", nodes[name].where)


def _never_placed(node: Node, scope: str) -> ScheduleError:
    if node.named:
        return ScheduleError(f"{node.id!r} is never placed in scope {scope!r}.", node.where)
    return ScheduleError(
        f"This statement has no id, and is never placed in scope {scope!r}.",
        node.where,
        details='Give it `annotations={T.WSID: "name"}`, or put it in `with T.ws_op("name"):`. '
        f"Until then it answers to {node.id!r}.",
    )


class _Resolver:
    """Resolves one role's lists."""

    def __init__(self, outline: Outline, schedule: WSSchedule, role: str) -> None:
        self._outline, self._role = outline, role
        self._lists = {scope.id: scope.bodies.get(role, ()) for scope in schedule.scopes}
        self._pipeline_of = {b: p.name for p in schedule.pipelines for b in p.buffers}
        self._pipelines = {pipeline.name for pipeline in schedule.pipelines}

    def _refuse(self, problem: str, where: Location | None, details: str = "") -> ScheduleError:
        return ScheduleError(f"Role {self._role!r} {problem}.", where, details=details)

    def scope(self, scope: Node, outer: frozenset[Side], in_turn: bool) -> tuple[Step, ...]:
        entries = self._lists[scope.id]
        nodes = {child.id: child for child in scope.body}
        staged = any(isinstance(e, WSOpRef) and e.stage is not None for e in entries)
        first = 0 if staged else min((e.stage for e in entries if e.stage is not None), default=0)
        open_spans: dict[Side, int] = {}
        turn: int | None = None
        steps = []
        for entry in entries:
            if isinstance(entry, WSSync):
                self._track_span(entry, open_spans, outer, scope)
                steps.append(
                    Step(
                        entry,
                        entry.stage + entry.delay - first,
                        in_turn=in_turn or turn is not None,
                    )
                )
            elif isinstance(entry, WSTurn):
                if in_turn or turn != (None if entry.takes else entry.stage):
                    raise self._refuse(
                        "must take and give its turn in pairs, at one stage", scope.where
                    )
                turn = entry.stage if entry.takes else None
                steps.append(Step(entry, entry.stage - first))
            else:
                step = self._operation(
                    entry, nodes[entry.id], outer | set(open_spans), in_turn or turn is not None
                )
                steps.append(replace(step, lag=self._stage(step, open_spans, first) - first))
        if open_spans or turn is not None:
            what = f"a span of {next(iter(open_spans)).pipeline!r}" if open_spans else "its turn"
            raise self._refuse(f"leaves {what} open at the end of scope {scope.id!r}", scope.where)
        self._check_lags(scope, steps)
        return tuple(steps)

    def _track_span(
        self, sync: WSSync, spans: dict[Side, int], outer: frozenset[Side], scope: Node
    ) -> None:
        side = Side(sync.pipeline, sync.kind.produces)
        if sync.pipeline not in self._pipelines:
            raise self._refuse(f"names an unknown pipeline {sync.pipeline!r}", scope.where)
        if sync.kind.opens:
            if side in spans or side in outer:
                raise self._refuse(f"reaches {sync!r} while that span is still open", scope.where)
            spans[side] = sync.stage
        elif side not in spans:
            raise self._refuse(f"reaches {sync!r} with no such span open in that list", scope.where)
        elif (opened := spans.pop(side)) != sync.stage:
            raise self._refuse(
                f"opens a span of {sync.pipeline!r} at stage {opened} and closes it at stage {sync.stage}",
                scope.where,
                "To release a slot late, use consumer_release(..., delay=1).",
            )

    def _operation(self, entry: WSOpRef, node: Node, spans: frozenset[Side], in_turn: bool) -> Step:
        if node.id in self._lists:
            if guarded := set(node.control) & set(self._pipeline_of):
                raise self._refuse(
                    f"steers scope {node.id!r} by {min(guarded)}, a pipeline's buffer", node.where
                )
            body = self.scope(node, spans, in_turn)
            sides = tuple(
                dict.fromkeys(side for step in body for side in step.sides if side in spans)
            )
            return Step(entry, 0, node, sides, in_turn, body, self._rotated(node, body))
        written = {self._pipeline_of[b] for b in node.writes if b in self._pipeline_of}
        if len(written) > 1:
            raise self._refuse(f"writes pipelines {sorted(written)} in one operation", node.where)
        found = []
        for buffer in sorted(node.touches & set(self._pipeline_of)):
            pipeline = self._pipeline_of[buffer]
            preferred = (
                Side(pipeline, pipeline in written),
                Side(pipeline, pipeline not in written),
            )
            side = next((side for side in preferred if side in spans), None)
            if side is None:
                raise self._refuse(
                    f"{'writes' if buffer in node.writes else 'reads'} {buffer} in {node.id!r}, "
                    f"outside the protection of pipeline {pipeline!r}",
                    node.where,
                    "Place it between producer_acquire and producer_commit, or between "
                    "consumer_wait and consumer_release.",
                )
            found.append(side)
        return Step(entry, 0, node, tuple(dict.fromkeys(found)), in_turn)

    def _stage(self, step: Step, spans: Mapping[Side, int], first: int) -> int:
        assert step.node
        stages = {spans[side] for side in step.sides if side in spans}
        stages |= set() if step.entry.stage is None else {step.entry.stage}
        if len(stages) > 1:
            raise self._refuse(
                f"ties {step.node.id!r} to stages {sorted(stages)} at once", step.node.where
            )
        return stages.pop() if stages else first

    def _check_lags(self, scope: Node, steps: Sequence[Step]) -> None:
        if any(step.lag for step in steps) and (
            scope.id == WSScope.ROOT or not scope.starts_at_zero
        ):
            raise self._refuse(
                f"has stage offsets or delays in {scope.id!r}; they need a loop that starts at 0",
                scope.where,
            )
        closes = [
            s.entry
            for s in flatten(steps)
            if isinstance(s.entry, WSSync) and not s.entry.kind.opens
        ]
        for sync in (s.entry for s in steps if isinstance(s.entry, WSSync) and s.entry.delay):
            if (
                sum((other.pipeline, other.kind) == (sync.pipeline, sync.kind) for other in closes)
                > 1
            ):
                raise self._refuse(
                    f"delays a release of {sync.pipeline!r}, which must then be its only one in {scope.id!r}",
                    scope.where,
                )

    def _rotated(self, scope: Node, steps: Sequence[Step]) -> dict[str, tuple[int, int]]:
        """Private buffers that an iteration still needs when a later one has overwritten them."""
        rotated = {}
        inside = {node.id for node in scope.walk()}
        outside: set[str] = set(scope.control)
        for node in self._outline.root.walk():
            if node.id not in inside:
                outside |= set(node.control) if node.is_loop else node.touches
        for buffer in filter(self._outline.is_private, sorted(set(scope.writes) - outside)):
            users = [s for s in steps if any(buffer in touched(inner) for inner in flatten([s]))]
            writer = next(child for child in scope.body if buffer in child.touches)
            source = next(
                (step for step in users if step.node is writer and step.body is None), None
            )
            if (
                source is None
                or buffer not in writer.overwrites
                or min(s.lag for s in users) < source.lag
            ):
                continue
            next_overwrite = (source.lag + 1, users.index(source))
            if any((step.lag, index) > next_overwrite for index, step in enumerate(users)):
                rotated[buffer] = (source.lag, max(step.lag for step in users))
        return rotated
