"""The loss's gradients.

A sum's or a mean's are known but for one factor, so forward makes them while it has the logits,
and backward only scales them. Losses that are not reduced need the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tilescale.ops import library
from torch_tilescale.ops.reduction.autograd import Gradients, RowFunction

_OPS = torch.ops.tilescale
_NONE = (False, False, False)
# No logit's gradient exceeds twice this, which float16 holds.
_LARGEST_FLOW = 2.0**14
_LEAST_WEIGHT = 1e-30


def linear_loss(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    loss: Tensor
    if library.is_recorded(x, w, bias):
        loss = _LinearLoss.apply(x, w, bias, *rest)  # type: ignore[no-untyped-call]
    else:
        loss = _OPS._linear_loss_parts.default(x, w, bias, *rest, None, _NONE)[0]
    return loss


def _flow(x: Tensor, weight: Tensor | None, scale: float) -> Tensor:
    """Stands for the loss's gradient. A loss scale is not known yet, so in float16 this does its
    job, and keeps the gradients of unlikely classes from vanishing."""
    one = x.new_ones((), dtype=torch.float32)
    if x.dtype != torch.float16:
        return one
    heaviest = one if weight is None else weight.abs().amax().float()
    return _LARGEST_FLOW / (heaviest * scale).clamp_min(_LEAST_WEIGHT)


class _LinearLoss(RowFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        x, _, _, _, weight, scale, _, _, ctx.reduction, _ = args
        tensors, ctx.options = args[:5], args[5:]
        if ctx.reduction == "none":
            ctx.save_for_backward(*tensors)
            return _OPS._linear_loss_parts.default(*args, None, _NONE)[0]
        flow, wanted = _flow(x, weight, scale), _wanted(ctx, tensors)
        loss, divisor, *gradients = _OPS._linear_loss_parts.default(*args, flow, wanted)
        factor = 1 / flow
        if ctx.reduction == "mean":  # With every target ignored, the gradients are zeros.
            factor = torch.where(divisor == 0, 0, factor / divisor)
        ctx.save_for_backward(*tensors[:3], factor, *gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        wanted = _wanted(ctx, saved)

        def gradients(grad: Tensor, x: Tensor, *_: object) -> tuple[Tensor | None, ...]:
            if ctx.reduction == "none":
                _, _, *found = _OPS._linear_loss_parts.default(*saved, *ctx.options, grad, wanted)
            else:
                found = [part * (grad * saved[3]) for part in saved[4:]]
            pairs = zip(found, wanted, strict=True)
            return tuple(part.to(x.dtype) if want else None for part, want in pairs)

        # Through the operands, so that a second derivative is an error, and not zero.
        found = Gradients.apply(gradients, *grads, *saved[:3])  # type: ignore[no-untyped-call]
        return *found, *(None,) * 7


def _wanted(ctx: Any, tensors: Any) -> list[bool]:
    pairs = zip(ctx.needs_input_grad[:3], tensors, strict=False)
    return [wanted and tensor is not None for wanted, tensor in pairs]
