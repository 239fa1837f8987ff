"""Finds, from dependences alone, the loads that can run ahead of their users."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_tilescale.lowering.schedule.outline import Node, Outline


@dataclass(frozen=True, eq=False)
class Feed:
    """Loads in one scope that share a pipeline, and the siblings that use what they bring."""

    scope: Node
    loads: tuple[Node, ...]
    users: tuple[Node, ...]

    @property
    def buffers(self) -> list[str]:
        return list(dict.fromkeys(load.writes[0] for load in self.loads))

    @property
    def name(self) -> str:
        return "_".join(self.buffers)


@dataclass(frozen=True, eq=False)
class Feeds:
    """`support` names the scalar operations behind the loads' addresses. `scopes` are the loops
    that a producer must enter, outermost first."""

    feeds: tuple[Feed, ...]
    support: frozenset[str]
    scopes: tuple[Node, ...]

    def is_innermost(self, scope: Node) -> bool:
        return not any(child.id == inner.id for child in scope.body for inner in self.scopes)

    def of(self, scope: Node) -> list[Feed]:
        return [feed for feed in self.feeds if feed.scope is scope]


def phases(nodes: Iterable[Node]) -> list[list[Node]]:
    """Neighbouring gemms are issued together, and count as one step."""
    groups: list[list[Node]] = []
    for node in nodes:
        if groups and node.kind == groups[-1][-1].kind == "gemm":
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def no_feeds(outline: Outline) -> Feeds:
    return Feeds((), frozenset(), (outline.root,))


def find_feeds(outline: Outline) -> Feeds:
    graph = _Graph(outline)
    feeds: list[Feed] = []
    support: set[str] = set()
    for scope in (node for node in outline.root.walk() if node.is_loop):
        found = []
        for buffer in dict.fromkeys(node.writes[0] for node in scope.body if node.is_load):
            feed = graph.feed(scope, buffer)
            needed = graph.support(feed.loads) if feed else None
            if feed and needed is not None:
                found.append(feed)
                support |= needed
        feeds += _merged(scope, found)
    entered = {
        a.id for name in (*support, *(f.loads[0].id for f in feeds)) for a in graph.ancestors(name)
    }
    scopes = tuple(
        node for node in outline.root.walk() if node.id in entered or node is outline.root
    )
    return Feeds(tuple(feeds), frozenset(support), scopes)


def _merged(scope: Node, feeds: Sequence[Feed]) -> list[Feed]:
    """Buffers that are needed over the same stretch cost one handshake between them."""
    loads = {load.id for feed in feeds for load in feed.loads}
    steps = phases(node for node in scope.body if node.id not in loads)
    step_of = {node.id: number for number, step in enumerate(steps) for node in step}
    groups: dict[tuple[int, int], list[Feed]] = {}
    for feed in feeds:
        groups.setdefault((step_of[feed.users[0].id], step_of[feed.users[-1].id]), []).append(feed)

    def in_order(nodes: Iterable[Node]) -> tuple[Node, ...]:
        wanted = {node.id for node in nodes}
        return tuple(node for node in scope.body if node.id in wanted)

    return [
        Feed(
            scope,
            in_order(n for f in group for n in f.loads),
            in_order(n for f in group for n in f.users),
        )
        for group in groups.values()
    ]


class _Graph:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._nodes = list(outline.root.walk())
        self._parents = {child.id: node for node in self._nodes for child in node.body}

    def ancestors(self, name: str) -> list[Node]:
        parent = self._parents.get(name)
        return [parent, *self.ancestors(parent.id)] if parent else []

    def feed(self, scope: Node, buffer: str) -> Feed | None:
        """The buffer's loads must fill it, and come before all its other uses."""
        siblings = [node for node in scope.body if buffer in node.touches]
        loads = [node for node in siblings if node.is_load and buffer in node.writes]
        users = siblings[len(loads) :]
        inside = {node.id for sibling in siblings for node in sibling.walk()}
        elsewhere = any(
            buffer in (node.control if node.is_loop else node.touches)
            for node in self._nodes
            if node.is_loop or node.id not in inside
        )
        held_back = scope.stages == 0 and not any(load.demanded for load in loads)
        in_order = all(a is b for a, b in zip(loads, siblings, strict=False))
        if elsewhere or held_back or not (users and in_order and buffer in loads[0].overwrites):
            return None
        return Feed(scope, tuple(loads), tuple(users))

    def support(self, loads: Sequence[Node]) -> set[str] | None:
        """The operations that the loads depend on, if a producer can simply repeat them."""
        outline = self._outline
        needed: set[str] = set()
        pending = list(loads)
        while pending:
            node = pending.pop()
            loops = self.ancestors(node.id)
            inputs = {*node.reads, *(name for loop in loops for name in loop.control)}
            if node.per_thread or any(loop.unfit_as_scope for loop in loops):
                return None
            for writer in self._nodes:
                if writer.is_loop or writer.id in needed or inputs.isdisjoint(writer.writes):
                    continue
                if writer.kind != "scalar" or any(
                    outline.storage[b].space != "local" for b in writer.writes
                ):
                    return None
                needed.add(writer.id)
                pending.append(writer)
        return needed
