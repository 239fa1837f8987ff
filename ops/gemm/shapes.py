"""Which operands the GEMM takes, and the shape of its result. Sizes may be symbolic."""

import torch
from torch import Tensor

from torch_tilescale._torch_private import is_expected, is_known
from torch_tilescale.ops.library import why_refused
from torch_tilescale.runtime.errors import ArgumentError

DTYPES = (torch.bfloat16, torch.float16)


def why_unsupported(a: Tensor, b: Tensor, bias: Tensor | None = None) -> str | None:
    """Why `gemm(a, b, bias)` would be refused, or None. Works on fake tensors."""
    return why_refused(output_shape, a, b, bias)


def output_shape(a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    """Raises ArgumentError for operands that the op does not take."""
    if a.dtype not in DTYPES:
        raise refusal(f"a is {a.dtype}; it must be torch.bfloat16 or torch.float16")
    if a.device.type not in ("cuda", "cpu", "meta"):
        raise refusal(f"a is on {a.device}; it must be on cuda or cpu")
    for name, tensor in (("a", a), ("b", b), ("bias", bias)):
        if tensor is not None:
            _check_like_a(name, tensor, a)
    for name, tensor in (("a", a), ("b", b)):
        if tensor.dim() < 2:
            raise refusal(f"{has_shape(name, tensor)}; it must have at least 2 dimensions")
    if not is_expected(a.shape[-1] == b.shape[-2]):
        raise refusal(
            f"{has_shape('b', b)}; it must have {a.shape[-1]} rows, since {has_shape('a', a)}"
        )
    shape = (*_batch_shape(a, b), a.shape[-2], b.shape[-1])
    if bias is not None and not broadcasts_to(bias, shape):
        raise refusal(f"{has_shape('bias', bias)}; it must broadcast to the output's, {shape}")
    return shape


def check_out(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    shape = output_shape(a, b, bias)
    _check_like_a("out", out, a)
    pairs = zip(out.shape, shape, strict=False)
    if out.dim() != len(shape) or not all(is_expected(got == needed) for got, needed in pairs):
        raise refusal(f"{has_shape('out', out)}; it must be {shape}")
    if is_known(out.numel() == 0):
        return
    if is_known(out.stride(-1) != 1) and is_known(shape[-1] > 1):
        raise refusal(f"out has strides {out.stride()}; its innermost stride must be 1")
    for size, stride in zip(shape, out.stride(), strict=True):
        if is_known(stride == 0) and is_known(size > 1):
            raise refusal(f"out has strides {out.stride()}; its elements must not share memory")


def _check_like_a(name: str, tensor: Tensor, a: Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise refusal(f"{name} has layout {tensor.layout}; it must be a dense tensor")
    if tensor.dtype != a.dtype:
        raise refusal(f"{name} is {tensor.dtype}; it must be {a.dtype}, as a is")
    if tensor.device != a.device:
        raise refusal(f"{name} is on {tensor.device}; it must be on {a.device}, as a is")


def _batch_shape(a: Tensor, b: Tensor) -> list[int]:
    rank = max(a.dim(), b.dim())
    a_batch, b_batch = ((1,) * (rank - x.dim()) + tuple(x.shape[:-2]) for x in (a, b))
    shape = []
    for of_a, of_b in zip(a_batch, b_batch, strict=True):
        if is_known(of_a == 1):
            shape.append(of_b)
        elif is_known(of_b == 1) or is_expected(of_a == of_b):
            shape.append(of_a)
        else:
            raise refusal(
                f"{has_shape('b', b)}; its batch dimensions must broadcast with those of a, "
                f"{tuple(a.shape[:-2])}"
            )
    return shape


def broadcasts_to(bias: Tensor, shape: tuple[int, ...]) -> bool:
    return bias.dim() <= len(shape) and all(
        is_known(size == 1) or is_expected(size == needed)
        for size, needed in zip(reversed(bias.shape), reversed(shape), strict=False)
    )


def has_shape(name: str, tensor: Tensor) -> str:
    return f"{name} has shape {tuple(tensor.shape)}"


def refusal(problem: str) -> ArgumentError:
    return ArgumentError(f"gemm: {problem}.")
