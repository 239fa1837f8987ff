"""Attention's first derivative, and errors for the derivatives that it lacks."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tilescale._torch_private import KeySet, in_forward_mode_ad
from torch_tilescale.ops import library
from torch_tilescale.ops.attention import calls

_forward = library.below_autograd("_attention_forward", calls.forward)
_backward = library.below_autograd("_attention_backward", calls.backward)


def differentiable_forward(keys: KeySet, *args: Any) -> Any:
    """The Autograd kernel of `_attention_forward`."""
    if _is_recorded(*args[:3]):
        return Attention.apply(*args, keys)  # type: ignore[no-untyped-call]
    return _forward(keys, *args)


def differentiable_backward(keys: KeySet, *args: Any) -> Any:
    """The Autograd kernel of `_attention_backward`. Without it, a second derivative would be
    wrong, with only a warning."""
    if _is_recorded(*args[:5]):
        return AttentionGradients.apply(keys, *args)  # type: ignore[no-untyped-call]
    return _backward(keys, *args)


def _is_recorded(*tensors: Tensor) -> bool:
    wanted = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return wanted or in_forward_mode_ad()


def _lacks(feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"attention: {feature} is not supported; use scaled_dot_product_attention under "
        "sdpa_kernel(SDPBackend.MATH)."
    )


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        scale: float | None,
        keys: KeySet,
    ) -> tuple[Tensor, Tensor]:
        out, lse = _forward(keys, q, k, v, mask, is_causal, scale)
        ctx.save_for_backward(q, k, v, out, lse, mask)
        ctx.is_causal, ctx.scale = is_causal, scale
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)  # Zeros for lse would cost a launch.
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, _ = grads
        if grad is None:
            return (None,) * 7
        dq, dk, dv = torch.ops.tilescale._attention_backward.default(
            grad, *ctx.saved_tensors, ctx.is_causal, ctx.scale
        )
        return dq, dk, dv, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise _lacks("forward-mode differentiation")


class AttentionGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keys: KeySet, *args: Any) -> Any:
        return _backward(keys, *args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise _lacks("double backward")

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise _lacks("forward-mode differentiation")
