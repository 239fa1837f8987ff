"""The pass over Dynamo's graph. Attention is taken here, since autograd fixes what is saved."""

from collections.abc import Callable

from torch import fx

from torch_tilescale._torch_private import example_size, is_certain
from torch_tilescale.backend import matchers
from torch_tilescale.backend.candidate import Call, Candidate, called, value
from torch_tilescale.backend.matchers import encoder_layer, flex_attention, multi_head, sdpa
from torch_tilescale.backend.policy import Policy

BEFORE_AUTOGRAD: matchers.Matchers = (
    sdpa.match,
    multi_head.match,
    encoder_layer.match,
    flex_attention.match,
)

_SWAPS: dict[str, list[tuple[int, ...]]] = {
    "transpose": [(1, 2), (2, 1), (-3, -2), (-2, -3)],
    "permute": [(0, 2, 1, 3)],
}


def take_attention(
    module: fx.GraphModule, policy: Policy, record: Callable[[Candidate, str | None], None]
) -> None:
    """Replaces what the policy takes, in sub-graphs too, and gives `record` what it leaves.
    What is taken is reported from the ATen graphs, which show the kernels that run."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        changed = False
        for candidate in matchers.candidates(part.graph, BEFORE_AUTOGRAD):
            reason = policy.why_left(candidate)
            if reason is not None:
                record(candidate, reason)
            else:
                assert isinstance(candidate.offer, Call)
                rewrite = _open if candidate.offer.opened else _replace
                rewrite(part.graph, candidate.nodes[0], candidate.offer)
                changed = True
        if changed:
            part.recompile()


def _open(graph: fx.Graph, old: fx.Node, call: Call) -> None:
    assert call.opened
    tracer, before = fx.proxy.GraphAppendingTracer(graph), old.prev
    args = [fx.Proxy(arg, tracer) if isinstance(arg, fx.Node) else arg for arg in call.args]
    with graph.inserting_before(old):
        proxies = call.opened(*args)
    result = tracer.create_arg(proxies)
    while (before := before.next) is not old:
        before.meta["stack_trace"] = old.meta.get("stack_trace")
    if isinstance(result, fx.Node):
        result.meta.update(old.meta)
    for user in list(old.users):  # The result may be a tuple, which is no node.
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda node: result if node is old else node
        )
    graph.erase_node(old)


def _replace(graph: fx.Graph, old: fx.Node, call: Call) -> None:
    with graph.inserting_before(old):
        added = [graph.call_function(call.target, call.args)]
        if value(old).requires_grad:
            # Backward needs ours, and the model may write to its own. Inductor drops the copy.
            added.append(graph.call_method("clone", (added[-1],)))
        if not _only_merges_heads(old):
            # Later views rely on torch's strides. Where ours are the same, this copies nothing.
            strides = [example_size(stride) or 0 for stride in value(old).stride()]
            order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
            back = [order.index(axis) for axis in range(len(order))]
            added.append(graph.call_method("permute", (added[-1], order)))
            added.append(graph.call_method("contiguous", (added[-1],)))
            added.append(graph.call_method("permute", (added[-1], back)))
    for node in added:
        node.meta.update({key: fact for key, fact in old.meta.items() if key != "example_value"})
    added[-1].meta.update(old.meta)
    old.replace_all_uses_with(added[-1])
    graph.erase_node(old)


def _only_merges_heads(result: fx.Node) -> bool:
    """Whether its one use is `transpose(1, 2)` into a contiguous tensor, which hides strides."""
    if value(result).dim() != 4 or len(result.users) != 1:
        return False
    (swap,) = result.users
    if swap.args[1:] not in _SWAPS.get(called(swap), ()) or len(swap.users) != 1:
        return False
    (merge,) = swap.users
    if called(merge) not in ("contiguous", "reshape", "flatten"):
        return False
    step = 1
    for size, stride in zip(value(merge).shape[::-1], value(merge).stride()[::-1], strict=True):
        if not (is_certain(size == 1) or is_certain(stride == step)):
            return False
        step *= size
    return True
