"""Adds nodes to the joint graph."""

from typing import Any

from torch import fx

from torch_tilescale._torch_private.aten_graphs import fake_mode_of
from torch_tilescale.backend.values import evaluate, value


def add_beside(call: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A node at the insertion point, with its fake value. It has the line of `call`, whose first
    argument is a tensor, and belongs to the same pass, forward or backward."""
    node = call.graph.call_function(target, args, kwargs)
    with fake_mode_of(value(call.args[0])):
        evaluate(node)
    node.meta |= {k: call.meta[k] for k in ("stack_trace", "partitioner_tag") if k in call.meta}
    return node
