"""`scaled_dot_product_attention`, on the Dynamo graph, and what layers around it share."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torch_tilescale._torch_private import example_size, is_plain_fake
from torch_tilescale.backend.candidate import (
    FP32_REASON,
    Call,
    Candidate,
    dtype_name,
    shape_text,
    value,
)
from torch_tilescale.backend.repeated_heads import before_repeat
from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.ops import attention

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_DEFAULTS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}
# After one of these, the graph's record of a tensor no longer shows what attention saw.
_RESHAPES_IN_PLACE = (
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_"),
)
_SLOW_MASK = (
    "the mask is additive, and the kernel reads one slowly: pass a boolean mask, "
    'or set options={"force": True}'
)


def match(node: fx.Node) -> Candidate | None:
    if node.target is not F.scaled_dot_product_attention:
        return None
    given: dict[str, Any] = _DEFAULTS | dict(zip(_PARAMETERS, node.args, strict=False))
    given.update(node.kwargs)
    q, k, v, mask, dropout, is_causal, scale = (given[name] for name in _PARAMETERS)
    dtype = value(node).dtype  # Under autocast, the operands' own dtypes say nothing.
    reason = why_unreadable([node, q, k, v, *filter(None, [mask])])
    if reason is None:
        k, v = before_repeat(k, q, node), before_repeat(v, q, node)
        reason = _obstacle(node, (q, k, v), mask, number(dropout), number(scale))
    facts = [summary("attention", dtype, q, k)]
    facts += ["causal"] * is_causal + ["masked"] * (mask is not None)
    call = Call(
        "attention",
        (q, k, v, mask, is_causal, scale),
        functools.partial(describe, dtype),
        why_slow=_SLOW_MASK if mask is not None and value(mask).dtype != torch.bool else None,
    )
    return Candidate((node,), ", ".join(facts), reason or call)


def summary(name: str, dtype: torch.dtype, q: fx.node.Argument, k: fx.node.Argument) -> str:
    return f"{name} {dtype_name(dtype)} {shape_text(value(q))} on {shape_text(value(k))}"


def split_heads(batch: int, length: int, width: int, heads: int, dtype: torch.dtype) -> Tensor:
    """Stands for a layer's q, k or v, with the sizes that it was traced with."""
    batch, length, width = (example_size(size) or 0 for size in (batch, length, width))
    return torch.empty(batch, heads, length, width // heads, dtype=dtype, device="meta")


def number(arg: Any) -> float | None:
    """Torch has already specialized on a symbolic one, since its op takes plain numbers."""
    found = value(arg) if isinstance(arg, fx.Node) else arg
    return None if found is None else float(found)


def why_unreadable(nodes: list[fx.Node]) -> str | None:
    tensors = [value(node) for node in nodes]
    if not all(map(is_plain_fake, tensors)):
        return "an operand is a tensor subclass, or is inside a torch.func transform"
    if any(example_size(n) is None for t in tensors for n in (*t.shape, *t.stride())):
        return "a size depends on a tensor's data"
    if any(user.target in _RESHAPES_IN_PLACE for node in nodes for user in node.users):
        return "an operand or the result is reshaped in place"
    return None


def _obstacle(
    node: fx.Node,
    operands: tuple[fx.Node, ...],
    mask: fx.Node | None,
    dropout: float | None,
    scale: float | None,
) -> str | None:
    result = value(node)
    if result.dtype == torch.float32:
        return FP32_REASON
    if dropout:
        return f"dropout_p is {dropout}, and the kernel has no dropout"
    if mask is not None and value(mask).requires_grad and result.requires_grad:
        return "the mask needs a gradient, and the kernel gives it none"
    q, k, v = (value(operand).detach().to(result.dtype) for operand in operands)
    return attention.why_unsupported(q, k, v, None if mask is None else value(mask).detach(), scale)


def describe(
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> KernelSpec | None:
    from torch_tilescale.ops.attention import kernels

    def folded(tensor: Tensor) -> Tensor:
        *batch, heads, length, size = (1, 1, *(example_size(n) or 0 for n in tensor.shape))
        return torch.empty(math.prod(batch), heads, length, size, dtype=dtype, device="meta")

    q, k, v = map(folded, (q, k, v))
    if not (q.numel() and k.numel() and v.numel()):
        return None
    return kernels.describe(q, k, v, mask, is_causal, number(scale))
