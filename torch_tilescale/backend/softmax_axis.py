"""Keeps Inductor's attention patterns, which ignore a softmax's axis, off other axes."""

import torch
from torch import fx

from torch_tilescale.backend.candidate import value

aten = torch.ops.aten


def hide_other_axes(graph: fx.Graph) -> None:
    """Gives the division of such a softmax another name, which no pattern holds."""
    for division in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        weights, total = division.args
        if not isinstance(total, fx.Node) or total.target != aten.sum.dim_IntList:
            continue
        if not isinstance(weights, fx.Node) or total.args[0] is not weights:
            continue
        if weights.target != aten.exp.default:
            continue
        if total.args[1:2] not in (([-1],), ([value(weights).dim() - 1],)):
            division.target = aten.true_divide.Tensor
