"""Runs the fp8 GEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.ops.gemm.arrangement import contiguous, transposed
from torch_tilescale.ops.gemm.plans import allocator_for, example_layout
from torch_tilescale.ops.planning import Operand, Work, planned
from torch_tilescale.ops.scaled_gemm import kernels, shapes
from torch_tilescale.ops.scaled_gemm.variant import Scaling, Variant
from torch_tilescale.runtime.binding import Layout
from torch_tilescale.runtime.executable import dtype_name


def _scales(scale: Tensor, scaling: Scaling, flipped: bool) -> Operand:
    layout = example_layout(scale)
    if scaling.by_line:
        return Operand.of(layout, flipped)
    if not scaling.by_step:
        return Operand(layout._replace(shape=(1, 1), strides=(1, 1)))
    return Operand(transposed(layout) if flipped else layout)


def _arrange(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
) -> tuple[dict[str, Operand], Layout, Work]:
    """The kernel's inputs, in its order, its result, and the kernel."""
    of_a, of_b = shapes.scalings(a, b, scale_a, scale_b, bias, out_dtype)
    inputs = {
        "a": Operand.of(example_layout(a), flipped=False),
        "b": Operand.of(example_layout(b), flipped=True),
        "scale_a": _scales(scale_a, of_a, flipped=True),
        "scale_b": _scales(scale_b, of_b, flipped=False),
    }
    if bias is not None:
        inputs["bias0"] = Operand.of_row(example_layout(bias))
    (m, k), (n, _) = inputs["a"].layout.shape, inputs["b"].layout.shape
    c = contiguous(dtype_name(shapes.result_dtype(out_dtype)), (m, n))
    variant = Variant(
        dtype_name(a.dtype),
        dtype_name(b.dtype),
        c.dtype,
        None if bias is None else dtype_name(bias.dtype),
        of_a,
        of_b,
        promoted=of_a.by_step or of_b.by_step or not fast_accum,
        aligned_output=c.suits_tma_stores,
    )
    # Scales are too small a part of the traffic to change the choice.
    few = {f"scale_{x}_{size}": 1 for x in "ab" for size in ("steps", "blocks")}
    return inputs, c, Work(kernels.family(variant), {"M": m, "N": n, "K": k, **few}, tokens="M")


def describe(*args: Any) -> KernelSpec | None:
    """The kernel for all the op's arguments, or None for an empty result. Works on fake tensors."""
    _, c, work = _arrange(*args)
    return None if c.is_empty else work.describe()


def _plan(*args: Any) -> Callable[..., Tensor]:
    like = args[0]
    inputs, c, work = _arrange(*args)
    allocate = allocator_for(c, like)
    if c.is_empty:
        return lambda *args: allocate()
    launch = work.prepare(like.device, **{name: x.layout for name, x in inputs.items()}, c=c)
    makers = [operand.maker(like) for operand in inputs.values()]

    def run(*args: Any) -> Tensor:
        tensors = [*(make(x) for make, x in zip(makers, args, strict=False)), allocate()]
        launch(tuple(tensor.data_ptr() for tensor in tensors))
        return tensors[-1]

    return run


scaled_gemm = planned(_plan)
