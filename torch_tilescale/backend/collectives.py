"""Puts the overlapped ops in place of an all-gather before a product, or a reduce-scatter after.

Every rank must decide alike, so nothing here depends on a size.
"""

import operator
from typing import Any

import torch
from torch import fx

from torch_tilescale.backend.fusion.nodes import (
    CONVERT,
    add_call,
    can_precede,
    is_view,
    move_before,
    readers,
)
from torch_tilescale.backend.matchers.gemm import NOT_FUSED
from torch_tilescale.backend.policy import Policy
from torch_tilescale.backend.row_moves import RowMoves, data_users, hand_over_sizes, moves_after
from torch_tilescale.backend.values import evaluate, same_sizes, value
from torch_tilescale.ops.collective import shapes
from torch_tilescale.ops.library import why_refused

aten = torch.ops.aten
_ops: Any = torch.ops.tilescale
_PRODUCTS = (aten.mm.default, aten.addmm.default)


def overlap_collectives(graph: fx.Graph, policy: Policy) -> None:
    if not policy.overlap_collectives or "gemm" in policy.disabled:
        return
    for rewrite, nodes in (
        (_gather, [node for node in graph.nodes if node.target in _PRODUCTS]),
        (_scatter, [node for node in graph.nodes if _awaited(node, "reduce_scatter_tensor")]),
    ):
        for node in nodes:
            if policy.why_not_on(value(node).device) is None:
                rewrite(node)


def _awaited(node: fx.Node, name: str) -> Any:
    """The collective of that name which this node, and nothing else, waits for."""
    if str(node.target) != "_c10d_functional.wait_tensor.default":
        return None
    (start,) = node.all_input_nodes
    is_it = str(start.target) == f"_c10d_functional.{name}.default" and len(data_users(start)) == 1
    return start if is_it and isinstance(start.args[-1], str) else None


def _is_left(product: fx.Node, reason: str | None) -> bool:
    if reason:
        product.meta[NOT_FUSED] = f"not overlapped: {reason}"
    return bool(reason)


def _cast_before_gathering(rows: fx.Node) -> None:
    """Autocast narrows the gathered rows, once for each product. If nothing reads them as they
    came, narrowing the shard gives the same values."""
    cast = RowMoves.behind(rows).source
    if cast.target != CONVERT:
        return
    wait, dtype = RowMoves.behind(cast.all_input_nodes[0]).source, value(cast).dtype
    start = _awaited(wait, "all_gather_into_tensor")
    if start is None or not dtype.itemsize == 2 < value(wait).dtype.itemsize:
        return
    moves, ends = moves_after(wait)
    if not all(_only_narrows(end, dtype) for end in ends):
        return
    if len(ends) > 1 and any(user.op == "output" for end in ends for user in readers(end)):
        return  # Results that were apart would share their memory.
    with start.graph.inserting_before(start):
        start.update_arg(0, add_call(start.graph, CONVERT, start.args[0], dtype))
    for node in (start, wait):
        node.meta["val"] = value(node).to(dtype)
    for node in moves:
        evaluate(node)
    for end in ends:
        end.replace_all_uses_with(end.all_input_nodes[0])
        end.graph.erase_node(end)


def _only_narrows(node: fx.Node, dtype: torch.dtype) -> bool:
    if node.target != CONVERT or value(node).dtype != dtype:
        return False
    return same_sizes(value(node).stride(), value(node.all_input_nodes[0]).stride())


def _gather(product: Any) -> None:
    _cast_before_gathering(product.args[-2])
    *bias, a, b = product.args
    moves, graph = RowMoves.behind(a), product.graph
    if (start := _awaited(wait := moves.source, "all_gather_into_tensor")) is None:
        return
    shard, _, group = start.args
    if _is_left(
        product,
        "it is scaled" * bool(product.kwargs)
        or "its weights are made after the gather" * (not can_precede(b, start))
        or why_refused(shapes.gathered_shapes, value(shard), value(b), group),
    ):
        return
    move_before(b, start)
    with graph.inserting_before(start):
        both = add_call(graph, _ops._all_gather_gemm.default, shard, b, group)
        out, gathered = (add_call(graph, operator.getitem, both, index) for index in (0, 1))
    hand_over_sizes(start, out, shard)
    result = moves.applied_to(out, shard)
    with graph.inserting_before(product):
        for row in bias:
            result = add_call(graph, aten.add.Tensor, result, row)
    wait.replace_all_uses_with(gathered)
    product.replace_all_uses_with(result)
    graph.erase_node(wait)
    graph.erase_node(start)
    _erase_back(product, both)
    if len(both.users) == 1:  # Nothing else wants the gathered rows, so they need no copy.
        both.target, both.meta["val"] = _ops.all_gather_gemm.default, value(out)
        out.replace_all_uses_with(both)
        graph.erase_node(out)


def _scatter(wait: fx.Node) -> None:
    start, graph = _awaited(wait, "reduce_scatter_tensor"), wait.graph
    partial, reduction, _, group = start.args
    moves = RowMoves.behind(partial)
    if (product := moves.source).target not in _PRODUCTS:
        return
    operands: Any = product.args
    a, b = operands[-2:]
    if _is_left(
        product,
        "each rank adds a bias before the sum" * (product.target != aten.mm.default)
        or f"the reduction is {reduction}" * (reduction != "sum")
        or "something else reads the product" * (not moves.is_only_use)
        or why_refused(shapes.gathered_shapes, value(a), value(b), group),
    ):
        return
    rows = moves.applied_to(a, b)
    with graph.inserting_before(start):
        result = add_call(graph, _ops.gemm_reduce_scatter.default, rows, b, group)
    hand_over_sizes(start, result, result)
    wait.replace_all_uses_with(result)
    graph.erase_node(wait)
    _erase_back(start, product)
    graph.erase_node(product)


def _erase_back(last: fx.Node, first: fx.Node) -> None:
    """Erases `last`, and then those of the moves after `first` that only it used."""
    inputs = last.all_input_nodes
    last.graph.erase_node(last)
    for node in inputs:
        moves = is_view(node) or node.target in (
            operator.getitem,
            aten.cat.default,
            aten.clone.default,
        )
        if moves and node > first and not node.users:
            _erase_back(node, first)
