"""The one op that `nn.TransformerEncoderLayer` runs in inference.

A layer that is not matched here stays whole, and `other_products` reports it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torch_tilescale._torch_private.dynamo import FUSED_ENCODER_LAYER
from torch_tilescale.backend.candidate import Call, Candidate, value
from torch_tilescale.backend.matchers import sdpa
from torch_tilescale.ops.attention import why_unsupported


def match(node: fx.Node) -> Candidate | None:
    if node.target is not FUSED_ENCODER_LAYER or node.kwargs:
        return None
    operands, mask = node.args[:18], node.args[18:19]
    source, width, heads = operands[:3]
    if any(mask) or not (isinstance(width, int) and isinstance(heads, int)):
        return None
    nodes = [node, *node.all_input_nodes]
    tensors = [n for n in nodes if isinstance(value(n), torch.Tensor)]
    dtype = value(node).dtype
    if sdpa.why_unreadable(tensors) or any(value(n).dtype != dtype for n in tensors):
        return None
    batch, length, _ = value(source).shape
    q = sdpa.split_heads(batch, length, width, heads, dtype)
    if why_unsupported(q, q, q):
        return None
    call = Call(
        "attention",
        operands,
        lambda *_: sdpa.describe(dtype, q, q, q, None, False, None),
        opened=_opened,
    )
    return Candidate((node,), sdpa.summary("TransformerEncoderLayer", dtype, source, source), call)


def _opened(x: Any, width: int, heads: int, *rest: Any) -> Any:
    qkv, mix, (use_gelu, norm_first, eps) = rest[0:2], rest[2:4], rest[4:7]
    first_norm, second_norm, up, down = rest[7:9], rest[9:11], rest[11:13], rest[13:15]

    def attend(x: Any) -> Any:
        parts = F.linear(x, *qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        out = torch.ops.tilescale.attention.default(parts[0], parts[1], parts[2])
        return F.linear(out.transpose(1, 2).flatten(2), *mix)

    def feed_forward(x: Any) -> Any:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x.contiguous()
