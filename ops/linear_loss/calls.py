"""Runs the loss on one buffer of logits, which some rows fill and their gradients overwrite."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.gemm import plans
from torch_tilescale.ops.linear_loss.products import multiply_into
from torch_tilescale.ops.linear_loss.speed import rows_at_once
from torch_tilescale.ops.reduction import calls as rows

_LINE = 64  # Elements in a cache line, on which each row of logits starts.


def new_parts(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, reduction, dtype, _, wanted = rest
    loss = x.new_empty(x.shape[:1] if reduction == "none" else (), dtype=dtype)
    shapes = zip(((), x.shape, w.shape, w.shape[:1]), (reduction == "mean", *wanted), strict=True)
    return loss, *(x.new_empty(s if want else 0, dtype=torch.float32) for s, want in shapes)


def parts(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    scale: float,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    dtype: torch.dtype,
    flow: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    from torch_tilescale.ops.reduction.kernels import run

    results = loss, divisor, dx, dw, d_bias = new_parts(x, w, reduction, dtype, flow, wanted)
    count, options = len(x), rows.LossOptions(scale, ignore_index, label_smoothing)
    losses = loss if reduction == "none" else x.new_empty(count, 2, dtype=torch.float32)
    buffer = _new_logits(x, w)
    statistics = x.new_empty(len(buffer), 3, dtype=torch.float32)
    d_bias.zero_()
    for top in range(0, count, len(buffer) or 1):
        these, height = slice(top, top + len(buffer)), min(len(buffer), count - top)
        logits, known = buffer[:height], (target[these], weight, statistics[:height])
        plans.gemm(x[these], w.mT, bias, logits)
        rows.row_losses(run, logits, *known, 1, options, losses[these])
        if flow is None:
            continue
        rows.loss_gradient(run, flow.expand(count)[these], None, *known, None, 1, options, logits)
        if wanted[0]:
            multiply_into(logits, w, dx[these], False)
        if wanted[1]:
            multiply_into(logits.mT, x[these], dw, top > 0)
        if wanted[2]:
            d_bias += logits.sum(0, dtype=torch.float32)
    if not count:
        dw.zero_()
    if reduction != "none":
        rows.total_loss(run, losses, loss, divisor if reduction == "mean" else None)
    return results


def describe(x: Tensor, w: Tensor, bias: Tensor | None) -> KernelSpec | None:
    """The kernel that makes the logits. It takes meta tensors too."""
    logits = _new_logits(x, w)
    return plans.describe(x[: len(logits)], w.mT, bias, out=logits)


def _new_logits(x: Tensor, w: Tensor) -> Tensor:
    height = rows_at_once(len(x), len(w))
    return x.new_empty(height, ceildiv(len(w), _LINE) * _LINE)[:, : len(w)]
