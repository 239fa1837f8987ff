"""The row ops' first derivatives, and errors for the derivatives that they lack.

Each `forward` takes `proceed`, which runs the op below autograd, and then the op's arguments.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

_OPS = torch.ops.tilescale
_Proceed = Callable[..., Any]
_Gradients = tuple[Tensor | None, ...]


def _lacks(feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"TileScale's row ops do not support {feature}; use their namesakes in torch.nn.functional."
    )


class RowFunction(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise _lacks("forward-mode differentiation")


class Gradients(RowFunction):
    """For the backward ops. Without it, a second derivative would be wrong, with only a warning."""

    @staticmethod
    def forward(ctx: Any, proceed: _Proceed, *args: Any) -> Any:
        return proceed(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise _lacks("double backward")


class Softmax(RowFunction):
    @staticmethod
    def forward(ctx: Any, proceed: _Proceed, x: Tensor, *options: Any) -> Any:
        out = proceed(x, *options)
        ctx.save_for_backward(out)
        ctx.options = (*options[:-1], x.dtype)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> _Gradients:
        dx = _OPS._softmax_backward.default(*grads, *ctx.saved_tensors, *ctx.options)
        return None, dx, *(None,) * 4


class Norm(RowFunction):
    @staticmethod
    def forward(ctx: Any, proceed: _Proceed, *args: Any) -> Any:
        x, residual, weight, bias, _, ctx.centered, _ = args
        out, summed, statistics = proceed(*args)
        ctx.save_for_backward(x if residual is None else summed, weight, statistics)
        ctx.dtypes = [None if t is None else t.dtype for t in (weight, bias)]
        ctx.mark_non_differentiable(statistics, *[summed] * (residual is None))
        ctx.set_materialize_grads(False)
        return out, summed, statistics

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> _Gradients:
        (grad, dx, _), wanted = grads, ctx.needs_input_grad[1:5]
        d_weight = d_bias = None
        if grad is not None:
            dtypes = (t if want else None for t, want in zip(ctx.dtypes, wanted[2:], strict=True))
            dx, d_weight, d_bias = _OPS._norm_backward.default(
                grad, dx, *ctx.saved_tensors, ctx.centered, *dtypes
            )
        found = zip((dx, dx, d_weight, d_bias), wanted, strict=True)
        return None, *(gradient if want else None for gradient, want in found), *(None,) * 3


class CrossEntropy(RowFunction):
    @staticmethod
    def forward(ctx: Any, proceed: _Proceed, *args: Any) -> Any:
        x, target, weight, *ctx.options, reduction, _ = args
        loss, statistics, divisor = proceed(*args)
        ctx.save_for_backward(
            x, target, weight, statistics, divisor if reduction == "mean" else None
        )
        ctx.mark_non_differentiable(statistics, divisor)
        ctx.set_materialize_grads(False)
        return loss, statistics, divisor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> _Gradients:
        dx = None
        if grads[0] is not None:
            dx = _OPS._cross_entropy_backward.default(grads[0], *ctx.saved_tensors, *ctx.options)
        return None, dx, *(None,) * 8


class Reduce(RowFunction):
    """Its gradient is pointwise, and is left to torch so that Inductor can fuse it."""

    @staticmethod
    def forward(ctx: Any, proceed: _Proceed, x: Tensor, *options: Any) -> Any:
        out, unrounded = proceed(x, *options)
        ctx.kind, ctx.scale, _ = options
        ctx.shape, ctx.dtype = x.shape, x.dtype
        if ctx.kind in ("amax", "logsumexp"):
            ctx.save_for_backward(x, unrounded)
        return out, unrounded

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> _Gradients:
        flow = ((grads[0] + grads[1]) * ctx.scale).unsqueeze(-1)
        if ctx.kind == "mean":
            flow = flow / ctx.shape[-1]
        elif ctx.kind != "sum":
            x, result = ctx.saved_tensors
            values, result = x.float() * ctx.scale, result.unsqueeze(-1)
            if ctx.kind == "amax":
                # A compiler may make x again, rounded otherwise, and then nothing equals `result`.
                ties = values == values.amax(-1, keepdim=True)
                flow = flow / ties.sum(-1, keepdim=True) * ties
            else:
                flow = flow * (values - result).exp()
        return None, flow.to(ctx.dtype).expand(ctx.shape), None, None, None
