"""Registers `torch.ops.tilescale.all_gather_gemm` and `gemm_reduce_scatter`.

Each is the other's derivative. Every rank must want the same gradients, or they would not make the
same calls.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_tilescale._torch_private import KeySet, in_forward_mode_ad
from torch_tilescale.ops import library
from torch_tilescale.ops.collective import calls, shapes
from torch_tilescale.runtime.errors import ArgumentError

_ops: Any = torch.ops.tilescale
_ARGUMENTS = "(Tensor a, Tensor b, str? group=None)"


def _fake_keeping(a: Tensor, b: Tensor, group: str | None = None) -> tuple[Tensor, ...]:
    return tuple(map(a.new_empty, shapes.gathered_shapes(a, b, group)))


def _fake_gather(a: Tensor, b: Tensor, group: str | None = None) -> Tensor:
    return _fake_keeping(a, b, group)[0]


def _fake_scatter(a: Tensor, b: Tensor, group: str | None = None) -> Tensor:
    return a.new_empty(shapes.scattered_shape(a, b, group))


library.define(f"all_gather_gemm{_ARGUMENTS} -> Tensor", calls.all_gather_gemm, _fake_gather)
library.define(
    f"gemm_reduce_scatter{_ARGUMENTS} -> Tensor", calls.gemm_reduce_scatter, _fake_scatter
)
# Private, with no autograd: it also gives all the ranks' `a`.
library.define(
    f"_all_gather_gemm{_ARGUMENTS} -> (Tensor, Tensor)",
    calls.all_gather_gemm_keeping,
    _fake_keeping,
)


def _of_weights(rows: Tensor, grad: Tensor, b: Tensor) -> Tensor:
    """In `b`'s own order, so that `w.grad` of `x @ w.T` needs no copy."""
    rows, grad = rows.flatten(0, -2), grad.flatten(0, -2)
    result: Tensor = _ops.gemm(rows.mT, grad) if b.is_contiguous() else _ops.gemm(grad.mT, rows).mT
    return result


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, group: str | None) -> Any:
        keeps, ctx.group = ctx.needs_input_grad[1], group
        out, rows = (
            _ops._all_gather_gemm(a, b, group)
            if keeps
            else (_ops.all_gather_gemm(a, b, group), None)
        )
        ctx.save_for_backward(rows, b)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (rows, b), (needs_a, needs_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        of_a = _ops.gemm_reduce_scatter(grad, b.mT, ctx.group) if needs_a else None
        return of_a, _of_weights(rows, grad, b) if needs_b else None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, group: str | None) -> Any:
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b)
        ctx.group = group
        return _ops.gemm_reduce_scatter(a, b, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (a, b), (needs_a, needs_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        if not needs_b:
            return _ops.all_gather_gemm(grad, b.mT, ctx.group), None, None
        # With no columns, only the gather is left.
        of_a, whole = _ops._all_gather_gemm(grad, b.mT if needs_a else b.mT[:, :0], ctx.group)
        return of_a if needs_a else None, _of_weights(a, whole, b), None


def _differentiate(name: str, run: Any, function: Any) -> None:
    proceed = library.below_autograd(name, run)

    def kernel(keys: KeySet, a: Tensor, b: Tensor, group: str | None = None) -> Any:
        if any(
            forward_ad.unpack_dual(x).tangent is not None for x in (a, b) if in_forward_mode_ad()
        ):
            raise ArgumentError(f"{name}: it has no forward-mode derivative.")
        recorded = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
        return function.apply(a, b, group) if recorded else proceed(keys, a, b, group)

    library.set_autograd(name, kernel)
    library.autocast_like_matmul(name)


_differentiate("all_gather_gemm", calls.all_gather_gemm, _Gather)
_differentiate("gemm_reduce_scatter", calls.gemm_reduce_scatter, _Scatter)
