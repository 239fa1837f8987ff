"""Lets all the layers that use one boolean mask share one pass over it."""

from collections.abc import Hashable

from torch import fx

_PACK = "tilescale._pack_mask.default"


def share_packed_masks(graph: fx.Graph) -> None:
    """The graph is functional, so equal views of one node hold equal values."""
    first: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if str(node.target) == _PACK:
            earlier = first.setdefault(_expression(node), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _expression(node: fx.Node) -> Hashable:
    arguments = fx.map_arg((node.args, node.kwargs), _identity)
    return node.target, repr(arguments)


def _identity(node: fx.Node) -> str:
    # Inductor has turned each `view` into a `reshape` by now, and both count as views.
    return repr(_expression(node)) if getattr(node.target, "is_view", False) else node.name
