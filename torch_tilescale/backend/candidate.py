"""What a matcher finds in a graph."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_tilescale import _torch_private
from torch_tilescale.lowering.launch import KernelSpec

# Stands for a size that depends on a tensor's data.
_TYPICAL_SIZE = 1024

FP32_REASON = (
    "the operands are fp32, and TileScale never lowers precision unasked: "
    "cast the model to bf16 or fp16, or run it under torch.autocast"
)

# Gives a node as something to compute with: a proxy, or its fake tensor. All else passes through.
Lift = Callable[[Any], Any]

_DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class Call:
    """A call of `torch.ops.tilescale.<op>`.

    `why_slow` is set where torch is expected to be faster.

    In an ATen graph, `describe` takes `args`, and gives the kernel that they get, or None for
    none. With `made`, the graph already holds the call, and there is nothing to decide or replace.

    In Dynamo's graph, `write` computes the candidate's result around the call. If the results of
    the nodes in `also` are wanted too, it returns them after that one. With `draws`, the call
    uses other random numbers than the nodes would.
    """

    op: str
    args: tuple[fx.node.Argument, ...] = ()
    describe: Callable[..., KernelSpec | None] | None = None
    why_slow: str | None = None
    made: bool = False
    write: Callable[[Lift], Any] | None = None
    also: tuple[fx.Node, ...] = ()
    draws: bool = False

    @property
    def target(self) -> Any:
        return getattr(torch.ops.tilescale, self.op).default

    def kernel(self) -> KernelSpec | None:
        values = [value(arg) if isinstance(arg, fx.Node) else arg for arg in self.args]
        if any(isinstance(v, torch.Tensor) and _torch_private.depends_on_data(v) for v in values):
            values = [_with_typical_sizes(v) if isinstance(v, torch.Tensor) else v for v in values]
        assert self.describe
        return self.describe(*values)


@dataclass(frozen=True)
class Candidate:
    """Some nodes, of which the last gives the result and is the only one with other users.

    `offer` is the call that could replace them, or the reason why there is none. With
    `holds_others`, they are matched again in smaller forms if they are left.
    """

    nodes: tuple[fx.Node, ...]
    summary: str
    offer: Call | str
    holds_others: bool = False

    @property
    def device(self) -> torch.device:
        result: Any = value(self.nodes[-1])
        first: torch.Tensor = result[0] if isinstance(result, (tuple, list)) else result
        return first.device


def value(node: fx.node.Argument) -> torch.Tensor:
    """The fake tensor that stands for a node's result, in Dynamo's graph or an ATen one."""
    assert isinstance(node, fx.Node)
    result: torch.Tensor = node.meta["val" if "val" in node.meta else "example_value"]
    return result


def lift_value(arg: Any) -> Any:
    """The `Lift` that only finds shapes and dtypes."""
    found = value(arg) if isinstance(arg, fx.Node) else arg
    return found.detach() if isinstance(found, torch.Tensor) else found


def same_sizes(left: Iterable[Any], right: Iterable[Any]) -> bool:
    """Whether they are equal whatever the dynamic sizes are. Adds no guard."""
    left, right = tuple(left), tuple(right)
    return len(left) == len(right) and all(
        map(_torch_private.is_certain, map(operator.eq, left, right))
    )


def called(node: fx.Node) -> str:
    """`reshape` for `x.reshape` and `torch.reshape` in Dynamo's graph. Empty for others' code."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if node.target in (getattr(torch, name, None), operator.getitem) else ""


def as_traced(node: fx.Node) -> Any:
    """A node's fake tensor or integer, with plain sizes. Its device decides the kernel too."""
    found: Any = value(node)
    return _with_typical_sizes(found) if isinstance(found, torch.Tensor) else _traced(found)


def _with_typical_sizes(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides = [_traced(n) for n in tensor.shape], [_traced(n) for n in tensor.stride()]
    offset = _traced(tensor.storage_offset())
    length = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    return tensor.new_empty(length).as_strided(shape, strides, offset)


def _traced(size: int | torch.SymInt) -> int:
    return _torch_private.guessed_size(size, _TYPICAL_SIZE)


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def shape_text(tensor: torch.Tensor) -> str:
    return "×".join(map(str, tensor.shape))


def op_name(node: fx.Node) -> str:
    """`mm` for `aten.mm.default`."""
    return str(node.target).split(".")[1]
