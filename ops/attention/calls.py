"""Runs the private ops on real tensors, handing the kernels only what they can read.

The kernels are imported on first use, to keep `import torch_tilescale` quick.
"""

import functools
import math

import torch
from torch import Tensor

from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.ops.attention import results
from torch_tilescale.runtime.binding import Layout
from torch_tilescale.runtime.executable import layout_of


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    from torch_tilescale.ops.attention import kernels

    if _any_empty(q, k, v):
        out, lse = results.new_out(q, v).zero_(), results.new_lse(q).fill_(-math.inf)
    else:
        q, k, v = map(_readable, (q, k, v))
        mask, scale = _expanded(mask, q, k), _scale_or_default(scale, q)
        out, lse = kernels.forward(q, k, v, mask, is_causal, scale)
    # Autograd would refuse in-place changes to a view that was made inside an op.
    return out.detach(), lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    from torch_tilescale.ops.attention import kernels

    if _any_empty(q, k, v):
        dq, dk, dv = (results.new_gradient(operand).zero_() for operand in (q, k, v))
    else:
        grad, q, k, v, out = map(_readable, (grad, q, k, v, out))
        mask, scale = _expanded(mask, q, k), _scale_or_default(scale, q)
        # Read here and not passed in, or a compiled graph would keep the value it was traced with.
        deterministic = torch.are_deterministic_algorithms_enabled()
        dq, dk, dv = kernels.backward(
            grad, q, k, v, out, lse, mask, is_causal, scale, deterministic
        )
    return dq.detach(), dk.detach(), dv.detach()


def describe_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> KernelSpec | None:
    from torch_tilescale.ops.attention import kernels

    return kernels.describe(q, k, v, mask, is_causal, scale)


def pack_mask(mask: Tensor) -> Tensor:
    from torch_tilescale.ops.attention import kernels

    packed = results.new_packed_mask(mask)
    if mask.numel():
        kernels.pack_mask(mask, packed)
    return packed


def _any_empty(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return not (q.numel() and k.numel() and v.numel())


def _readable(tensor: Tensor) -> Tensor:
    if _suits_tma(layout_of(tensor)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=1024)
def _suits_tma(layout: Layout) -> bool:
    return layout.suits_tma


def _expanded(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if mask is None:
        return None
    is_packed = mask.dtype == torch.int32
    return mask.contiguous() if is_packed else mask.expand(*q.shape[:3], k.shape[2])


def _scale_or_default(scale: float | None, q: Tensor) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale
