"""Nodes that only move whole rows about. They commute with a product on the right."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_tilescale.backend.fusion.nodes import RESHAPES, add_call
from torch_tilescale.backend.values import same_sizes, value

aten = torch.ops.aten
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


@dataclass(frozen=True)
class RowMoves:
    """`steps` lead from `source` to some node. A `cat` stands for its split too."""

    source: fx.Node
    steps: tuple[fx.Node, ...]

    @classmethod
    def behind(cls, node: fx.Node) -> "RowMoves":
        steps: list[fx.Node] = []
        while (earlier := _moved_from(node)) is not None:
            steps.insert(0, node)
            node = earlier
        return cls(node, tuple(steps))

    @property
    def is_only_use(self) -> bool:
        """Whether nothing else reads the source, or anything on the way."""
        parts = (part for step in self.steps for part in step.all_input_nodes if _is_part(part))
        return all(len(data_users(node)) == 1 for node in (self.source, *self.steps, *parts))

    def applied_to(self, rows: fx.Node, as_wide: fx.Node) -> fx.Node:
        """The same moves of other `rows`. Whatever asks the old nodes for a size asks the new ones
        instead, or for the length of a row, `as_wide`. So the old ones can be erased."""
        hand_over_sizes(self.source, rows, as_wide)
        for step in self.steps:
            with rows.graph.inserting_before(step):
                rows = _repeated(step, rows)
            hand_over_sizes(step, rows, as_wide)
        return rows


def moves_after(source: fx.Node) -> tuple[list[fx.Node], set[fx.Node]]:
    """The nodes that only move the source's rows, in order, and the others that read those."""
    moves, ends, pending = set[fx.Node](), set[fx.Node](), data_users(source)
    while pending:
        node = pending.pop()
        if not (node.target in _SPLITS or _is_part(node) or _moved_from(node)):
            ends.add(node)
        elif node not in moves:
            moves.add(node)
            pending += data_users(node)
    return sorted(moves), ends


def data_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target != aten.sym_size.int]


def hand_over_sizes(old: fx.Node, as_tall: fx.Node, as_wide: fx.Node) -> None:
    for query in old.users.keys() - data_users(old):
        is_width = query.args[1] in (-1, value(old).dim() - 1)
        query.args = (as_wide, -1) if is_width else (as_tall, query.args[1])


def _repeated(step: fx.Node, rows: fx.Node) -> fx.Node:
    graph, width = rows.graph, value(rows).shape[-1]
    args: Any = step.args
    if step.target in RESHAPES:
        length = width if isinstance(width, int) else add_call(graph, aten.sym_size.int, rows, -1)
        return add_call(graph, aten.reshape.default, rows, [*args[1][:-1], length])
    if step.target != aten.cat.default:
        return (
            rows
            if step.target == aten.clone.default
            else add_call(graph, step.target, rows, args[1])
        )
    split = args[0][0].args[0]
    pieces = add_call(graph, split.target, rows, *split.args[1:])
    parts = [add_call(graph, operator.getitem, pieces, part.args[1]) for part in args[0]]
    return add_call(graph, step.target, parts, *args[1:])


def _is_part(node: fx.Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].target in _SPLITS


def _moved_from(node: fx.Node) -> fx.Node | None:
    args: Any = node.args
    source: fx.Node
    if node.target in (*RESHAPES, aten.clone.default):
        source, keeps_rows = args[0], True
    elif node.target == aten.permute.default:
        source, keeps_rows = args[0], args[1][-1:] in ([-1], [len(args[1]) - 1])
    elif node.target == aten.cat.default and all(map(_is_part, args[0])):
        split, *others = {part.args[0] for part in args[0]}
        source, dims = split.args[0], (*args[1:], *split.args[2:])
        keeps_rows = not (others or node.kwargs or split.kwargs)
        keeps_rows &= all(dim not in (-1, value(source).dim() - 1) for dim in dims)
    else:
        return None
    before, after = value(source), value(node)
    has_rows = min(before.dim(), after.dim()) >= 2
    return (
        source
        if keeps_rows and has_rows and same_sizes(before.shape[-1:], after.shape[-1:])
        else None
    )
