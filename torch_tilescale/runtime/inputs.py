"""Generated arguments, for checking and timing a kernel."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_tilescale.lowering import sizes
from torch_tilescale.lowering.launch import ScalarParam, TensorParam
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.interface import default_device


class TensorSupplyType(enum.Enum):
    """Integer gives whole numbers from -2 to 2, and Uniform and Auto floats from -1 to 1. Randn is
    the standard normal. Normal has a mean of -1, which TileLang programs' tolerances count on.
    Random integer tensors always get Integer's values."""

    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


class Input(NamedTuple):
    """A parameter, as a `supply_prog` sees it. A run-time size is its name; a number has none."""

    name: str
    dtype: torch.dtype
    shape: tuple[sizes.Size, ...]
    strides: tuple[sizes.Size, ...]

    @classmethod
    def of(cls, param: TensorParam | ScalarParam) -> "Input":
        layout = (param.shape, param.strides) if isinstance(param, TensorParam) else ((), ())
        return cls(param.name, getattr(torch, param.dtype), *layout)


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Auto,
) -> Callable[[Input], Any]:
    if not isinstance(supply_type, TensorSupplyType):
        raise ArgumentError(f"The supply type is {supply_type!r}; it must be a TensorSupplyType.")
    return functools.partial(_generate, supply_type)


def _generate(kind: TensorSupplyType, param: Input) -> torch.Tensor:
    layout: Any = param.shape, param.strides
    if not param.shape or not all(isinstance(size, int) for size in param.shape + param.strides):
        what = "has a run-time size" if param.shape else "is a number"
        raise ArgumentError(
            f"{param.name} {what}, so no value can be made up for it. Pass input_tensors, or when "
            "tuning, use set_autotune_inputs or supply_prog."
        )
    tensor = torch.empty_strided(*layout, dtype=param.dtype, device=default_device())
    count = tensor.untyped_storage().nbytes() // param.dtype.itemsize
    drawn_as = torch.float64 if param.dtype is torch.float64 else torch.float32
    values = torch.empty(count, dtype=drawn_as, device=tensor.device)
    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        values.fill_(kind is TensorSupplyType.One)
    elif param.dtype is torch.bool:
        values.random_(0, 2)
    elif kind is TensorSupplyType.Integer or not param.dtype.is_floating_point:
        values.random_(-2 if param.dtype.is_signed else 0, 3)
    elif kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        values.normal_(mean=-1 if kind is TensorSupplyType.Normal else 0)
    else:
        values.uniform_(-1, 1)
    return values.to(param.dtype).as_strided(*layout)
