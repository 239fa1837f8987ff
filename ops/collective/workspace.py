"""One symmetric buffer for each group and device, which every call uses in turn."""

import math
from dataclasses import dataclass

import torch

from torch_tilescale.distributed.allocator import Allocator, tensor
from torch_tilescale.distributed.groups import Group
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.tuning import is_capturing


@dataclass
class _Workspace:
    allocator: Allocator
    memory: torch.Tensor
    in_a_graph: bool = False


_workspaces: dict[tuple[Group, torch.device], _Workspace] = {}


def inbox(group: Group, like: torch.Tensor, *shape: int) -> tuple[torch.Tensor, Allocator]:
    """Growing is collective. The ranks ask for the same sizes, so all grow at the same call."""
    size, device = math.prod(shape) * like.element_size(), like.device
    held, capturing = _workspaces.get((group, device)), is_capturing(device)
    if held is None or held.allocator.size < size:
        if capturing:
            raise ArgumentError(
                f"The workspace must grow to {size:,} bytes, which it cannot do while a CUDA graph "
                "is captured. Call the op once with these shapes first."
            )
        if held and not held.in_a_graph:
            _workspaces.pop((group, device)).allocator.close()
        allocator = Allocator(size, device, group)
        held = _Workspace(allocator, tensor(size, torch.uint8, allocator=allocator))
        _workspaces[group, device] = held
    held.in_a_graph |= capturing
    return held.memory[:size].view(like.dtype).view(shape), held.allocator
