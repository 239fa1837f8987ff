"""Finds, from dependences alone, the loads that can run ahead of their users."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_tilescale.lowering.schedule.outline import Node, Outline

_SMALL_BYTES = 2048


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
    that a producer must enter, outermost first. `obstacles` says, for each other buffer that is
    loaded, why it has no pipeline."""

    feeds: tuple[Feed, ...]
    support: frozenset[str]
    scopes: tuple[Node, ...]
    obstacles: tuple[tuple[str, str], ...] = ()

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
    loads = [node for node in outline.root.walk() if node.is_load]
    found: list[Feed] = []
    obstacles = {}
    for buffer in dict.fromkeys(load.writes[0] for load in loads):
        of_buffer = graph.feeds(buffer)
        needed = (
            None
            if isinstance(of_buffer, str)
            else graph.support([n for f in of_buffer for n in f.loads])
        )
        if isinstance(of_buffer, str):
            obstacles[buffer] = of_buffer
        elif needed is None:
            obstacles[buffer] = "a producer could not work out its addresses, or enter its loops"
        else:
            # A buffer that several scopes fill keeps one ring of its own, which they all use.
            (found if len(of_buffer) == 1 else feeds).extend(of_buffer)
            support |= needed
    for scope in (node for node in outline.root.walk() if node.is_loop):
        feeds += _merged(scope, [feed for feed in found if feed.scope is scope], outline)
    entered = {
        a.id for name in (*support, *(f.loads[0].id for f in feeds)) for a in graph.ancestors(name)
    }
    scopes = tuple(
        node for node in outline.root.walk() if node.id in entered or node is outline.root
    )
    return Feeds(tuple(feeds), frozenset(support), scopes, tuple(obstacles.items()))


def _merged(scope: Node, feeds: Sequence[Feed], outline: Outline) -> list[Feed]:
    """Buffers that are needed over the same stretch cost one handshake between them. A small one
    also joins the shortest stretch that holds its own."""
    loads = {load.id for feed in feeds for load in feed.loads}
    steps = phases(node for node in scope.body if node.id not in loads)
    step_of = {node.id: number for number, step in enumerate(steps) for node in step}
    groups: dict[tuple[int, int], list[Feed]] = {}
    stretch = {feed: (step_of[feed.users[0].id], step_of[feed.users[-1].id]) for feed in feeds}
    large = [stretch[f] for f in feeds if outline.storage[f.buffers[0]].bytes > _SMALL_BYTES]
    for feed, (first, last) in stretch.items():
        around = [(a, b) for a, b in large if a <= first and last <= b]
        key = min(around, key=lambda ends: ends[1] - ends[0], default=(first, last))
        groups.setdefault(key, []).append(feed)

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

    def feeds(self, buffer: str) -> list[Feed] | str:
        """One feed for each scope that loads the buffer, or why it can have none."""
        if buffer in self._outline.exposed:
            return "other blocks write it too"
        loaded = (node for node in self._nodes if node.is_load and buffer in node.writes)
        feeds = []
        for scope in {
            self._parents[node.id].id: self._parents[node.id] for node in loaded
        }.values():
            siblings = [node for node in scope.body if buffer in node.touches]
            loads = [node for node in siblings if node.is_load and buffer in node.writes]
            users = siblings[len(loads) :]
            if scope.stages == 0 and not any(load.demanded for load in loads):
                return "its loop has num_stages=0"
            in_order = all(a is b for a, b in zip(loads, siblings, strict=False))
            if not (users and in_order and buffer in loads[0].overwrites):
                return "its loads do not fill it before each use"
            feeds.append(Feed(scope, tuple(loads), tuple(users)))
        served = Counter(
            n.id for f in feeds for sibling in f.loads + f.users for n in sibling.walk()
        )
        for node in self._nodes:
            if (
                buffer in node.control
                if node.is_loop
                else buffer in node.touches and served[node.id] != 1
            ):
                return f"{node.id!r} uses it outside the stretch that a load serves"
        return feeds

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
