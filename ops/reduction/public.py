"""The public ops, which take the arguments of their `torch.nn.functional` namesakes."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_tilescale._torch_private import has_autocast_rule, is_expected
from torch_tilescale.ops.reduction import checks
from torch_tilescale.runtime.errors import ArgumentError

_OPS = torch.ops.tilescale


def _require(op: str, *problems: Iterator[str]) -> None:
    if problem := next(itertools.chain(*problems), None):
        raise ArgumentError(f"{op}: {problem}.")


def _result_dtype(namesake: str, x: Tensor) -> torch.dtype:
    """Where autocast would run the namesake in float32, so is the result. No input is copied."""
    device = x.device.type
    widens = (
        device in ("cpu", "cuda")
        and torch.is_autocast_enabled(device)
        and has_autocast_rule(namesake, device)
    )
    return torch.float32 if widens else x.dtype


def _softmax(name: str, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    if x.ndim == 0:
        return _softmax(name, x.unsqueeze(0), dim, dtype).squeeze(0)
    if dtype is None:
        dtype = _result_dtype(f"{name}.int", x)
    elif dtype != torch.float32 or x.dtype not in (torch.bfloat16, torch.float16):
        x = x.to(dtype)
    arguments = x, dim, 1.0, name == "log_softmax", dtype
    _require(name, checks.softmax(*arguments))
    out: Tensor = _OPS._softmax.default(*arguments)
    return out


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return _softmax("softmax", input, dim, dtype)


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    return _softmax("log_softmax", input, dim, dtype)


def _norm(
    name: str,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    count = len(shape)
    if not 0 < count <= x.ndim or not all(
        is_expected(a == b) for a, b in zip(x.shape[-count:], shape, strict=True)
    ):
        raise ArgumentError(
            f"{name}: normalized_shape is {tuple(shape)}; it must be one or more of the last "
            f"sizes of input, which has shape {tuple(x.shape)}."
        )
    rows = x
    if count > 1:
        _require(name, *(checks.beside(x, *n, shape) for n in (("weight", weight), ("bias", bias))))
        rows = x.flatten(-count)
        weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
    arguments = rows, None, weight, bias, eps, name == "layer_norm", _result_dtype(name, x)
    _require(name, checks.norm(*arguments))
    out: Tensor = _OPS._norm.default(*arguments)[0]
    return out.view(x.shape) if count > 1 else out


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm("rms_norm", input, normalized_shape, weight, None, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _norm("layer_norm", input, normalized_shape, weight, bias, eps)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    dim = int(input.ndim > 1)
    if target.is_floating_point():
        if ignore_index >= 0:
            raise ArgumentError("cross_entropy: ignore_index needs classes, not probabilities.")
        return _against_probabilities(input, target, weight, dim, reduction, label_smoothing)
    target = target.long() if target.dtype == torch.uint8 else target
    if input.ndim == 1 and target.shape == (1,):
        target = target.squeeze(0)
    dtype = _result_dtype("nll_loss", input)
    arguments = input, target, weight, dim, 1.0, ignore_index, label_smoothing, reduction, dtype
    _require("cross_entropy", checks.cross_entropy(*arguments))
    loss: Tensor = _OPS._cross_entropy.default(*arguments)[0]
    return loss


def _against_probabilities(
    x: Tensor, target: Tensor, weight: Tensor | None, dim: int, reduction: str, smoothing: float
) -> Tensor:
    """Only the log_softmax is ours."""
    arguments = x, dim, 1.0, True, torch.float32
    _require(
        "cross_entropy",
        checks.softmax(*arguments),
        checks.loss_options(smoothing, reduction),
        checks.beside(x, "target", target, x.shape),
        checks.beside(x, "weight", weight, x.shape[dim : dim + 1]),
    )
    shares = target.float() * (1 - smoothing) + smoothing / max(x.shape[dim], 1)
    dtype = torch.promote_types(_result_dtype("nll_loss", x), target.dtype)
    if weight is not None:
        shares = shares * weight.view(-1, *[1] * (x.ndim - 2))
        dtype = torch.promote_types(dtype, weight.dtype)
    loss: Tensor = -(_OPS._softmax.default(*arguments) * shares).sum(dim)
    if reduction != "none":
        loss = loss.mean() if reduction == "mean" else loss.sum()
    return loss.to(dtype)
