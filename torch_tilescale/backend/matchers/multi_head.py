"""The one call that `nn.MultiheadAttention` leaves on the Dynamo graph."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torch_tilescale.backend.candidate import FP32_REASON, Call, Candidate, value
from torch_tilescale.backend.matchers import sdpa
from torch_tilescale.ops.attention import why_unsupported

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_EXTRA_KEYS = ("bias_k", "bias_v", "add_zero_attn", "static_k", "static_v")
_OPERANDS = (
    *("query", "key", "value", "in_proj_weight", "q_proj_weight", "k_proj_weight"),
    *("v_proj_weight", "in_proj_bias", "out_proj_weight", "out_proj_bias"),
)


def match(node: fx.Node) -> Candidate | None:
    if node.target is not F.multi_head_attention_forward:
        return None
    bound = _SIGNATURE.bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if given["use_separate_proj_weight"]:
        given["in_proj_weight"] = None
    dtype = node.meta["example_value"][0].dtype
    summary = sdpa.summary("MultiheadAttention", dtype, given["query"], given["key"])
    if reason := _obstacle(given, dtype):
        return Candidate((node,), summary, reason)
    heads, is_causal = given["num_heads"], given["is_causal"]
    query, key = (value(given[name]).shape for name in ("query", "key"))
    q, k = (sdpa.split_heads(s[1], s[0], query[2], heads, dtype) for s in (query, key))
    packed = given["query"] is given["key"] is given["value"]
    call = Call(
        "attention",
        tuple(given[name] for name in _OPERANDS),
        lambda *_: sdpa.describe(dtype, q, k, k, None, is_causal, None),
        opened=functools.partial(_opened, heads, is_causal, packed),
    )
    return Candidate((node,), summary, why_unsupported(q, k, k) or call)


def _obstacle(given: dict[str, Any], dtype: torch.dtype) -> str | None:
    operands = [given[name] for name in _OPERANDS if given[name] is not None]
    if reason := sdpa.why_unreadable(operands):
        return reason
    if dtype == torch.float32:
        return FP32_REASON
    if given["need_weights"] is not False:
        return "the kernel never forms the attention weights: pass need_weights=False"
    if given["training"] and sdpa.number(given["dropout_p"]):
        return "the layer has dropout, and the kernel has none"
    # As in torch, the causal hint stands for attn_mask.
    is_masked = given["attn_mask"] is not None and not given["is_causal"]
    if is_masked or given["key_padding_mask"] is not None:
        return "the layer makes its masks additive, and the kernel reads those slowly"
    if any(given[name] for name in _EXTRA_KEYS):
        return "the layer adds keys of its own"
    if value(given["query"]).dim() != 3 or not isinstance(given["num_heads"], int):
        return "the input has no batch dimension, or the number of heads is dynamic"
    return None


def _opened(heads: int, is_causal: bool, packed: bool, *operands: Any) -> tuple[Any, None]:
    """The tensors are (length, batch, width)."""
    query, key, values, weight, *weights, bias, out_weight, out_bias = operands
    if packed and weight is not None:
        parts = F.linear(query, weight, bias).chunk(3, -1)
        projected = [parts[index] for index in range(3)]
    else:
        weights = weights if weight is None else weight.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = [F.linear(x, weights[i], biases[i]) for i, x in enumerate((query, key, values))]
    q, k, v = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in projected)
    out = torch.ops.tilescale.attention.default(q, k, v, None, is_causal)
    return F.linear(out.permute(2, 0, 1, 3).flatten(2).contiguous(), out_weight, out_bias), None
