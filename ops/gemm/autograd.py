"""The GEMM's derivatives. They are GEMMs too, so they can be differentiated again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tilescale._torch_private import KeySet, in_forward_mode_ad, is_known
from torch_tilescale.ops import library
from torch_tilescale.ops.gemm import plans

_below_autograd: Callable[..., Tensor] = library.below_autograd("gemm", plans.gemm)


def differentiable_gemm(keys: KeySet, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """The op's Autograd kernel. `torch.library.register_autograd` costs more than a launch."""
    wanted = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    if (wanted and torch.is_grad_enabled()) or in_forward_mode_ad():
        out: Tensor = GemmFunction.apply(a, b, bias, keys)  # type: ignore[no-untyped-call]
        return out
    return _below_autograd(keys, a, b, bias)


class GemmFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, keys: KeySet) -> Tensor:
        out = _below_autograd(keys, a, b, bias)
        needs_a, needs_b, needs_bias, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.a = (a.shape, a.stride()) if needs_a else None
        ctx.b = (b.shape, b.stride()) if needs_b else None
        ctx.bias_shape = bias.shape if needs_bias and bias is not None else None
        if in_forward_mode_ad():
            ctx.save_for_forward(a, b)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (a, b) = grads, ctx.saved_tensors
        return (
            None if ctx.a is None else _gradient(grad, b.mT, *ctx.a),
            None if ctx.b is None else _gradient(a.mT, grad, *ctx.b),
            None if ctx.bias_shape is None else grad.sum_to_size(ctx.bias_shape),
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        (a, b), (of_a, of_b, of_bias, _) = ctx.saved_tensors, tangents
        return _gemm(a, of_b, _gemm(of_a, b, of_bias))


def _gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = torch.ops.tilescale.gemm.default(a, b, bias)
    return out


def _gradient(left: Tensor, right: Tensor, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    """`left @ right`, summed to an operand's shape."""
    if is_known(strides[-2] == 1) and not is_known(strides[-1] == 1):
        # The operand is a transpose, as in `x @ w.T`. In the same order, `w.grad` needs no copy.
        return _summed_product(right.mT, left.mT, (*shape[:-2], shape[-1], shape[-2])).mT
    return _summed_product(left, right, tuple(shape))


def _summed_product(left: Tensor, right: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast dimensions join K, so that the kernel sums over them, in fp32."""
    rank = max(left.dim(), right.dim())
    batch = (1,) * (rank - len(shape)) + shape[:-2]
    summed = tuple(dim for dim, size in enumerate(batch) if is_known(size == 1))
    if not summed:
        return _gemm(left, right)
    kept = rank - 2 - len(summed)
    left, right = (x[(None,) * (rank - x.dim())] for x in (left, right))
    left = left.movedim(summed, tuple(range(kept + 1, rank - 1))).flatten(kept + 1)
    right = right.movedim(summed, tuple(range(kept, rank - 2))).flatten(kept, -2)
    return _gemm(left, right).view(shape)
