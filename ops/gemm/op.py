"""Registers `torch.ops.tilescale.gemm`, and the private forms that the backend puts in graphs."""

from torch import Tensor

from torch_tilescale.ops import library
from torch_tilescale.ops.gemm import fused_plans, fused_shapes, plans, vendor
from torch_tilescale.ops.gemm.autograd import differentiable_gemm
from torch_tilescale.ops.gemm.shapes import check_out, output_shape


def _fake_gemm(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return a.new_empty(output_shape(a, b, bias))


def _gemm_out(a: Tensor, b: Tensor, bias: Tensor | None, timed: int = 0, *, out: Tensor) -> None:
    (vendor.fastest_gemm if timed else plans.gemm)(a, b, bias, out, timed)


def _fake_out(a: Tensor, b: Tensor, bias: Tensor | None, timed: int = 0, *, out: Tensor) -> None:
    check_out(a, b, bias, out)


library.define("gemm(Tensor a, Tensor b, Tensor? bias=None) -> Tensor", plans.gemm, _fake_gemm)
library.set_autograd("gemm", differentiable_gemm)
library.autocast_like_matmul("gemm")

# Private: it has no autograd and no autocast, and trusts that `out` overlaps no operand.
# `timed` is how many candidate kernels to time, beside torch's, or 0 to choose by estimate.
library.define(
    "_gemm_out(Tensor a, Tensor b, Tensor? bias, int timed=0, *, Tensor(a!) out) -> ()",
    _gemm_out,
    _fake_out,
)


def _fake_fused(
    a: Tensor,
    b: list[Tensor],
    inputs: list[Tensor],
    epilogue: str,
    joined: bool = False,
    timed: int = 0,
) -> list[Tensor]:
    results = fused_shapes.fused_results(a, b, inputs, epilogue, joined)
    return [a.new_empty(shape, dtype=dtype) for shape, dtype in results]


def _fake_gemms(
    a: Tensor, b: list[Tensor], bias: list[Tensor | None], timed: int = 0
) -> list[Tensor]:
    return [a.new_empty(shape) for shape in fused_shapes.side_by_side_results(a, b, bias)]


# These have no autograd either. The epilogue's first inputs are each `a @ b[i]`, in float32, and
# `inputs` follow. With `joined`, its first two results are the halves of one tensor's rows.
library.define(
    "_fused_gemm(Tensor a, Tensor[] b, Tensor[] inputs, str epilogue, bool joined=False, "
    "int timed=0) -> Tensor[]",
    fused_plans.fused_gemm,
    _fake_fused,
)
library.define(
    "_gemms(Tensor a, Tensor[] b, Tensor?[] bias, int timed=0) -> Tensor[]",
    fused_plans.gemms,
    _fake_gemms,
)
