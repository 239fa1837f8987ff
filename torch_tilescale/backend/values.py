"""What a graph records of a node: its fake value and its op. None of this adds a guard."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_tilescale import _torch_private
from torch_tilescale.runtime.binding import span

# Stands for a size that depends on a tensor's data.
_TYPICAL_SIZE = 1024
# Gives a node as something to compute with: a proxy, or its fake tensor. All else passes through.
Lift = Callable[[Any], Any]


def value(node: fx.node.Argument) -> torch.Tensor:
    """The fake tensor that stands for a node's result, in Dynamo's graph or an ATen one."""
    assert isinstance(node, fx.Node)
    result: torch.Tensor = node.meta["val" if "val" in node.meta else "example_value"]
    return result


def evaluate(call: Any) -> None:
    """Gives a new or changed call in an ATen graph its fake value, from its arguments'."""
    args, kwargs = fx.map_arg((call.args, call.kwargs), value)
    call.meta["val"] = call.target(*args, **kwargs)


def lift_value(arg: Any) -> Any:
    """The `Lift` that only finds shapes and dtypes."""
    found = value(arg) if isinstance(arg, fx.Node) else arg
    return found.detach() if isinstance(found, torch.Tensor) else found


def same_sizes(left: Iterable[Any], right: Iterable[Any]) -> bool:
    """Whether they are equal whatever the dynamic sizes are."""
    left, right = tuple(left), tuple(right)
    return len(left) == len(right) and all(
        map(_torch_private.is_certain, map(operator.eq, left, right))
    )


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Whatever the dynamic sizes are."""
    step = 1
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not (_torch_private.is_certain(size == 1) or _torch_private.is_certain(stride == step)):
            return False
        step *= size
    return True


def called(node: fx.Node) -> str:
    """`reshape` for `x.reshape` and `torch.reshape` in Dynamo's graph. Empty for others' code."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if node.target in (getattr(torch, name, None), operator.getitem) else ""


def op_name(node: fx.Node) -> str:
    """`mm` for `aten.mm.default`."""
    return str(node.target).split(".")[1]


def as_traced(node: fx.Node) -> Any:
    """A node's fake tensor or integer, with plain sizes. Its device decides the kernel too."""
    found: Any = value(node)
    return with_typical_sizes(found) if isinstance(found, torch.Tensor) else traced_size(found)


def with_typical_sizes(tensor: torch.Tensor) -> torch.Tensor:
    return TracedTensor.of(tensor).blank(tensor.new_empty)


@dataclass(frozen=True)
class TracedTensor:
    """A fake tensor's layout in plain numbers, which another process can read."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: torch.Tensor) -> "TracedTensor":
        shape, strides = (tuple(map(traced_size, sizes)) for sizes in (x.shape, x.stride()))
        return cls(x.dtype, shape, strides, traced_size(x.storage_offset()))

    def blank(self, empty: Callable[..., torch.Tensor]) -> torch.Tensor:
        storage = empty(self.offset + span(self.shape, self.strides), dtype=self.dtype)
        return storage.as_strided(self.shape, self.strides, self.offset)


def traced_size(size: int | torch.SymInt) -> int:
    return _torch_private.guessed_size(size, _TYPICAL_SIZE)
