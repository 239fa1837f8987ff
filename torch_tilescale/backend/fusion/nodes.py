"""What fusion needs to know about the nodes of an ATen graph."""

import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from torch_tilescale.backend.values import evaluate, same_sizes

aten = torch.ops.aten

# These keep every element's place in row-major order.
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CONVERT = torch.ops.prims.convert_element_type.default
_LIBRARY_CALLS = ("mm.", "convolution", "attention")
# The gradients of these find the winning elements by `==`.
_SELECTIONS = re.compile(r"\.(a?max|a?min|aminmax|\w*median|\w*_reduce)\.")


def tensor_of(node: object) -> torch.Tensor | None:
    found = node.meta.get("val") if isinstance(node, fx.Node) else None
    return found if isinstance(found, torch.Tensor) else None


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def is_pointwise(node: fx.Node) -> bool:
    return node.target == CONVERT or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_opaque(node: fx.Node) -> bool:
    """Whether Inductor can fuse nothing with it, so that its operands and results are in memory."""
    if node.op != "call_function":
        return True
    if node.target is operator.getitem:
        return is_opaque(node.all_input_nodes[0])
    if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
        return True
    return any(name in str(node.target) for name in _LIBRARY_CALLS)


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The users of a node and of its views, apart from those views."""
    for user in node.users:
        yield from readers(user) if is_view(user) else (user,)


def is_in_memory(node: fx.Node, anchor: fx.Node) -> bool:
    """Whether a value that is read after `anchor` is stored, whatever is fused."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return is_opaque(node) or any(is_opaque(user) or user < anchor for user in readers(node))


def is_compared_exactly(product: fx.Node) -> bool:
    """Whether something that Inductor computes from it may meet an `==`, here or in backward.

    Inductor may compute that value twice, and would not match an epilogue's last bits.
    """
    seen, pending = set(), list(product.users)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.target in (aten.eq.Tensor, aten.ne.Tensor) or _SELECTIONS.search(str(node.target)):
            return True
        pending += () if is_opaque(node) else node.users
    return False


def following(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes after this one, up to the first that a read must not be moved across."""
    while (node := node.next).op != "output":
        if node.op == "call_function" and node.is_impure():
            return
        yield node


def same_value(first: Any, second: Any) -> bool:
    """Each linear layer makes its own view of its input, and under autocast, its own cast."""
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(same_value, first, second))
    if not (isinstance(first, fx.Node) and isinstance(second, fx.Node)):
        return bool(first == second)
    values = first.meta.get("val"), second.meta.get("val")
    if all(isinstance(size, torch.SymInt) for size in values):
        return same_sizes(values[:1], values[1:])
    return first is second or (
        first.target == second.target
        and (is_view(first) or first.target in (CONVERT, aten.clone.default))
        and first.kwargs == second.kwargs
        and same_value(first.args, second.args)
    )


def can_precede(node: fx.Node, anchor: fx.Node) -> bool:
    """Whether the node comes before `anchor`, or is light work on values that do."""
    return _late_ancestors(node, anchor) is not None


def move_before(node: fx.Node, anchor: fx.Node) -> None:
    for late in sorted(_late_ancestors(node, anchor) or ()):
        anchor.prepend(late)


def _late_ancestors(node: fx.Node, anchor: fx.Node) -> set[fx.Node] | None:
    found, pending = set(), [node]
    while pending:
        if (late := pending.pop()) < anchor or late in found:
            continue
        is_size = late.target in (aten.sym_size.int, operator.mul, operator.add, operator.floordiv)
        light = late.op == "get_attr" or is_size or is_view(late) or is_pointwise(late)
        if late is anchor or not light:
            return None
        found.add(late)
        pending += late.all_input_nodes
    return found


def add_call(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    """A new node at the graph's insertion point, with its fake value."""
    node = graph.call_function(target, args)
    evaluate(node)
    return node


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases those of the nodes that nothing uses, and the light work that only they used."""
    pending = set(nodes)
    while pending:
        pending.remove(node := max(pending))
        if not node.users:
            pending.update(x for x in node.all_input_nodes if is_view(x) or is_pointwise(x))
            node.graph.erase_node(node)
