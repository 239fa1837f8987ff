"""What a matcher finds in a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_tilescale import _torch_private
from torch_tilescale.lowering.launch import KernelSpec

# Stands for a size that depends on a tensor's data.
_TYPICAL_SIZE = 1024

_DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class Call:
    """A call of `torch.ops.tilescale.<op>`.

    `describe` takes the same arguments, and gives the kernel that they get, or None for none.
    """

    op: str
    args: tuple[fx.Node, ...]
    describe: Callable[..., KernelSpec | None]

    @property
    def target(self) -> Any:
        return getattr(torch.ops.tilescale, self.op).default

    def kernel(self) -> KernelSpec | None:
        tensors = [value(arg) for arg in self.args]
        sizes = (n for t in tensors for n in (*t.shape, *t.stride(), t.storage_offset()))
        if any(_torch_private.example_size(size) is None for size in sizes):
            tensors = [_with_typical_sizes(tensor) for tensor in tensors]
        return self.describe(*tensors)


@dataclass(frozen=True)
class Candidate:
    """Some nodes, of which the last gives the result and is the only one with other users.

    `offer` is the call that could replace them, or the reason why there is none.
    """

    nodes: tuple[fx.Node, ...]
    summary: str
    offer: Call | str

    @property
    def device(self) -> torch.device:
        return value(self.nodes[-1]).device


def value(node: fx.node.Argument) -> torch.Tensor:
    """The fake tensor that stands for a node's result."""
    assert isinstance(node, fx.Node)
    result: torch.Tensor = node.meta["val"]
    return result


def _with_typical_sizes(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides = [_traced(n) for n in tensor.shape], [_traced(n) for n in tensor.stride()]
    offset = _traced(tensor.storage_offset())
    length = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    return torch.empty(length, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)


def _traced(size: int | torch.SymInt) -> int:
    known = _torch_private.example_size(size)
    return _TYPICAL_SIZE if known is None else known


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def shape_text(tensor: torch.Tensor) -> str:
    return "×".join(map(str, tensor.shape))


def op_name(node: fx.Node) -> str:
    """`mm` for `aten.mm.default`."""
    return str(node.target).split(".")[1]
