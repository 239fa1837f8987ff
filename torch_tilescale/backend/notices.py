"""Warns, once each, of a graph that gets none of the matmul and attention kernels.

The passes cannot: they do not run when Inductor finds the graph in its cache.
"""

import logging

import torch
from torch import fx

from torch_tilescale.backend.policy import Policy

_LAYERS = ("linear", "addmm", "multi_head_attention_forward", "_transformer_encoder_layer_fwd")

_log = logging.getLogger(__name__)
_given: set[str] = set()


def notify_if_all_is_left(module: fx.GraphModule, policy: Policy) -> None:
    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    nodes = [node for part in parts for node in part.graph.nodes]
    values = (node.meta.get("example_value") for node in nodes)
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    reasons = [policy.why_not_on(device) for device in sorted({x.device for x in tensors}, key=str)]
    if reasons and all(reasons):
        warn_once(f"TileScale leaves a graph to Inductor: {reasons[-1]}.")
    elif any(getattr(node.target, "__name__", "") in _LAYERS for node in nodes):
        floats = {x.dtype for x in tensors if x.is_floating_point()}
        if floats == {torch.float32} and torch.backends.cuda.matmul.fp32_precision != "tf32":
            warn_once(
                "TileScale leaves this model's matmuls and attention to Inductor, since they are "
                "fp32. To change that, call `model.to(torch.bfloat16)`, or run it under "
                '`with torch.autocast("cuda", torch.bfloat16):`.'
            )


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        _log.warning("%s", message)
