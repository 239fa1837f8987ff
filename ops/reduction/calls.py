"""The private ops. Each makes its results, and hands `run` the jobs that fill them.

With a `run` that does nothing they are their own fake functions, so sizes may be symbolic.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_tilescale.ops.reduction import tiling
from torch_tilescale.ops.reduction.jobs import Job, Run
from torch_tilescale.runtime.targets import machine_of

_FLOAT = torch.float32


def _like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _per_row(x: Tensor, dim: int, *count: int, dtype: torch.dtype = _FLOAT) -> Tensor:
    return x.new_empty((*x.shape[:dim], *x.shape[dim + 1 :], *count), dtype=dtype)


def _or_empty(result: Tensor | None, x: Tensor) -> Tensor:
    return x.new_empty(0) if result is None else result


def softmax(run: Run, x: Tensor, dim: int, scale: float, log: bool, dtype: torch.dtype) -> Tensor:
    out = _like(x, dtype)
    run(
        Job("softmax.forward", (log,), dim % x.ndim, {"x": x, "out": out}, {}, {}, {"scale": scale})
    )
    return out


def softmax_backward(
    run: Run, grad: Tensor, out: Tensor, dim: int, scale: float, log: bool, dtype: torch.dtype
) -> Tensor:
    dx = _like(out, dtype)
    matrices = {"out": out, "grad": grad, "dx": dx}
    run(Job("softmax.backward", (log,), dim % out.ndim, matrices, numbers={"scale": scale}))
    return dx


def reduce(
    run: Run, x: Tensor, kind: str, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    dim = x.ndim - 1
    out, unrounded = _per_row(x, dim, dtype=dtype), _per_row(x, dim)
    per_row = {"out": out, "unrounded": unrounded}
    run(Job("loss.reduce", (kind,), dim, {"x": x}, per_row, numbers={"scale": scale}))
    return out, unrounded


def norm(
    run: Run,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    dim = x.ndim - 1
    out, statistics = _like(x, dtype), _per_row(x, dim, 2)
    summed = None if residual is None else _like(x, torch.promote_types(x.dtype, residual.dtype))
    matrices = {"x": x, "residual": residual, "summed": summed, "out": out}
    per_row, others = {"statistics": statistics}, {"weight": weight, "bias": bias}
    heavy = bias is not None and (residual is not None or bias.itemsize > x.itemsize)
    run(Job("norm.forward", (centered,), dim, matrices, per_row, others, {"eps": eps}, heavy))
    return out, _or_empty(summed, x), statistics


def norm_backward(
    run: Run,
    grad: Tensor,
    grad_summed: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    centered: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` is what was normalized. A gradient whose dtype is None is not wanted, and is empty."""
    dim, width = x.ndim - 1, x.shape[-1]
    dx = _like(x, x.dtype)
    d_weight, d_bias = (
        None if dtype is None else x.new_empty(width, dtype=dtype)
        for dtype in (weight_dtype, bias_dtype)
    )
    results = dx, _or_empty(d_weight, x), _or_empty(d_bias, x)
    if run is skip:  # The workspace's size would add guards on the sizes.
        return results

    inputs = {"x": x, "grad": grad}
    per_row: dict[str, Tensor] = {"statistics": statistics}
    matrices = {**inputs, "grad_summed": grad_summed, "dx": dx}
    element_bytes = max(t.itemsize for t in matrices.values() if t is not None)
    heavy = grad_summed is not None
    count, machine = statistics.numel() // 2, machine_of(x.device)
    plan = tiling.plan_norm_backward(element_bytes, count, width, heavy, machine)
    if plan.two_passes:
        per_row["sums"] = _per_row(x, dim, 2)
        run(Job("norm_backward.row_sums", (centered,), dim, inputs, per_row, {"weight": weight}))
    weight_shares, bias_shares = (
        None if result is None else x.new_empty(plan.shares, width, dtype=_FLOAT)
        for result in (d_weight, d_bias)
    )
    shares = {"weight_shares": weight_shares, "bias_shares": bias_shares}
    others = {"weight": weight, **shares}
    run(Job("norm_backward.gradients", (centered,), dim, matrices, per_row, others, {}, heavy))
    if d_weight is not None or d_bias is not None:
        wanted = {name: share for name, share in shares.items() if share is not None}
        totals = {"d_weight": d_weight, "d_bias": d_bias}
        run(Job("norm_backward.column_sums", (), 1, wanted, others=totals))
    return results


class LossOptions(NamedTuple):
    """Named as the programs name them."""

    scale: float
    ignored: int
    smoothing: float


def cross_entropy(
    run: Run,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int,
    scale: float,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    dim %= x.ndim
    statistics = _per_row(x, dim, 3)
    divisor = x.new_empty((), dtype=_FLOAT) if reduction == "mean" else None
    if reduction == "none":
        loss = losses = _per_row(x, dim, dtype=dtype)
    else:
        loss, losses = x.new_empty((), dtype=dtype), _per_row(x, dim, 2)
    options = LossOptions(scale, ignore_index, label_smoothing)
    row_losses(run, x, target, weight, statistics, dim, options, losses)
    if reduction != "none" and run is not skip:
        total_loss(run, losses, loss, divisor)
    return loss, statistics, _or_empty(divisor, statistics)


def row_losses(
    run: Run,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    dim: int,
    options: LossOptions,
    losses: Tensor,
) -> None:
    """`losses` has one number for each row, or a pair for `total_loss`."""
    name = "parts" if losses.ndim > target.ndim else "loss"
    per_row = {"target": target, "statistics": statistics, name: losses}
    smooth, others = options.smoothing != 0, {"weight": weight}
    run(Job("loss.forward", (smooth,), dim, {"x": x}, per_row, others, options._asdict(), smooth))


def total_loss(run: Run, losses: Tensor, loss: Tensor, divisor: Tensor | None) -> None:
    parts = {"parts": losses.view(-1, 2)}
    run(Job("loss.total", (), 1, parts, others={"loss": loss, "divisor": divisor}))


def cross_entropy_backward(
    run: Run,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    divisor: Tensor | None,
    dim: int,
    scale: float,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    dx, options = _like(x, x.dtype), LossOptions(scale, ignore_index, label_smoothing)
    loss_gradient(run, grad, x, target, weight, statistics, divisor, dim % x.ndim, options, dx)
    return dx


def loss_gradient(
    run: Run,
    grad: Tensor,
    x: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    divisor: Tensor | None,
    dim: int,
    options: LossOptions,
    dx: Tensor,
) -> None:
    """With no `x`, the logits are in `dx`."""
    per_row = {"target": target, "statistics": statistics, "grad": grad.expand(target.shape)}
    matrices = {"dx": dx} if x is None else {"x": x, "dx": dx}
    smooth, others = options.smoothing != 0, {"weight": weight, "divisor": divisor}
    run(Job("loss.backward", (smooth,), dim, matrices, per_row, others, options._asdict(), smooth))


def skip(job: Job) -> None:
    """The `run` of a fake function."""
