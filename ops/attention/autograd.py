"""Attention's first derivative, and errors for the derivatives that it lacks."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tilescale._torch_private import KeySet
from torch_tilescale.ops import library
from torch_tilescale.ops.attention import calls

_forward = library.below_autograd("_attention_forward", calls.forward)
_backward = library.below_autograd("_attention_backward", calls.backward)


def differentiable_forward(keys: KeySet, *args: Any) -> Any:
    """The Autograd kernel of `_attention_forward`."""
    if library.is_recorded(*args[:3]):
        return Attention.apply(keys, *args)  # type: ignore[no-untyped-call]
    return _forward(keys, *args)


def differentiable_backward(keys: KeySet, *args: Any) -> Any:
    """The Autograd kernel of `_attention_backward`. Without it, a second derivative would be
    wrong, with only a warning."""
    if library.is_recorded(*args[:5]):
        return AttentionGradients.apply(keys, *args)  # type: ignore[no-untyped-call]
    return _backward(keys, *args)


def _lacks(feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"attention: {feature} is not supported; use scaled_dot_product_attention under "
        "sdpa_kernel(SDPBackend.MATH)."
    )


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keys: KeySet, *args: Any) -> tuple[Tensor, Tensor]:
        out, statistics = _forward(keys, *args)
        q, k, v, seed, ctx.dropout_p, mask, *ctx.options, inputs, ctx.numbers = args
        ctx.save_for_backward(q, k, v, out, statistics, seed, mask, *inputs)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)  # Zeros for the statistics would cost a launch.
        return out, statistics

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad, _), saved = grads, ctx.saved_tensors
        gradients = (None, None, None)
        if grad is not None:
            gradients = torch.ops.tilescale._attention_backward.default(
                grad, *saved[:6], ctx.dropout_p, saved[6], *ctx.options, saved[7:], ctx.numbers
            )
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 4)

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
