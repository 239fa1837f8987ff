"""Registers `torch.ops.tilescale.gemm`, and `_gemm_out` for graphs that own their buffers."""

from torch import Tensor

from torch_tilescale.ops import library
from torch_tilescale.ops.gemm import plans
from torch_tilescale.ops.gemm.autograd import differentiable_gemm
from torch_tilescale.ops.gemm.shapes import check_out, output_shape


def _fake_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return a.new_empty(output_shape(a, b, bias))


def _gemm_out(a: Tensor, b: Tensor, bias: Tensor | None, timed: int = 0, *, out: Tensor) -> None:
    plans.gemm(a, b, bias, out, timed)


def _fake_out(a: Tensor, b: Tensor, bias: Tensor | None, timed: int = 0, *, out: Tensor) -> None:
    check_out(a, b, bias, out)


library.define("gemm(Tensor a, Tensor b, Tensor? bias=None) -> Tensor", plans.gemm, _fake_gemm)
library.set_autograd("gemm", differentiable_gemm)
library.autocast_like_matmul("gemm")

# Private: it has no autograd and no autocast, and trusts that `out` overlaps no operand.
# `timed` is how many candidate kernels to time, or 0 to choose by estimate.
library.define(
    "_gemm_out(Tensor a, Tensor b, Tensor? bias, int timed=0, *, Tensor(a!) out) -> ()",
    _gemm_out,
    _fake_out,
)
