"""Registers the private ops. They trust that `why_unsupported` has passed their arguments."""

from torch_tilescale.ops import library
from torch_tilescale.ops.linear_loss import autograd, calls

_ARGUMENTS = (
    "Tensor x, Tensor w, Tensor? bias, Tensor target, Tensor? weight, float scale, "
    "int ignore_index, float label_smoothing, str reduction, ScalarType dtype"
)

# `cross_entropy(scale * linear(x, w, bias), target, weight, ...)`, for a matrix `x`.
library.define_composite(f"_linear_loss({_ARGUMENTS}) -> Tensor", autograd.linear_loss)

# It has no autograd. `wanted` picks among the gradients of x, w and bias, and the rest are empty.
# They are float32, and are those of the rows' losses summed with the factors `flow`.
library.define(
    f"_linear_loss_parts({_ARGUMENTS}, Tensor? flow, bool[3] wanted)"
    " -> (Tensor loss, Tensor divisor, Tensor dx, Tensor dw, Tensor d_bias)",
    calls.parts,
    calls.new_parts,
)
