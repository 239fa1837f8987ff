"""Why the op cannot take its arguments. The tensors may be fake."""

from typing import Any

from torch import Tensor

from torch_tilescale._torch_private import is_expected
from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.ops import gemm
from torch_tilescale.ops.reduction import checks


def why_unsupported(
    x: Tensor, w: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None, *options: Any
) -> str | None:
    if reason := gemm.why_unsupported(x, w.mT, bias):
        return reason
    run = ALIGNMENT // x.itemsize
    if not is_expected(w.size(1) % run == 0):
        return f"the layer's input has {w.size(1)} features; they must be a multiple of {run}"
    logits = x.new_empty(x.size(0), w.size(0))
    return next(checks.cross_entropy(logits, target, weight, 1, *options), None)
