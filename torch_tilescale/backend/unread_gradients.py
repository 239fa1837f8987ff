"""Spares the linear loss the gradients that nothing reads.

Its forward pass makes them. Under checkpointing, backward makes them again, and a loss that is only
logged has no backward at all.
"""

import operator

import torch
from torch import fx

from torch_tilescale._torch_private import inductor
from torch_tilescale.backend.values import evaluate

_FIRST_GRADIENT = 2


def drop_unread_gradients(graph: fx.Graph) -> None:
    """For a forward or a backward graph, once the two are apart."""
    target = torch.ops.tilescale._linear_loss_parts.default
    for call in graph.find_nodes(op="call_function", target=target):
        if any(user.target is not operator.getitem for user in call.users):
            continue
        read = {user.args[1] for user in call.users}
        *given, flow, wanted = call.args
        assert isinstance(wanted, (list, tuple))
        kept = [want and place in read for place, want in enumerate(wanted, _FIRST_GRADIENT)]
        if kept != list(wanted):
            call.args = (*given, flow if any(kept) else None, kept)
            inductor.free_strides(call)
            evaluate(call)
