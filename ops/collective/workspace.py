"""One symmetric buffer for each group and device, which every call uses in turn."""

from dataclasses import dataclass

import torch

from torch_tilescale.distributed.allocator import Allocator, tensor
from torch_tilescale.distributed.groups import Group
from torch_tilescale.ops.collective.shapes import RUN
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.tuning import is_capturing

# What the ranks meet for when no kernel follows.
_GROWING, _EMPTY = 1, 2
_PLACE_BYTES = 256


@dataclass
class _Workspace:
    """`stream` is the last to have used it outside a CUDA graph."""

    allocator: Allocator
    memory: torch.Tensor
    in_a_graph: bool = False
    stream: torch.cuda.Stream | None = None


_workspaces: dict[tuple[Group, torch.device], _Workspace] = {}


def slots(group: Group, like: torch.Tensor, count: int, rows: int, columns: int) -> torch.Tensor:
    """Matrices with padded rows. Before a launch the ranks compare the tensor's shape and place,
    so each amount of padding has its own place."""
    padding = -columns % RUN
    size = count * rows * (columns + padding) * like.element_size()
    memory = _take(group, like.device, size + RUN * _PLACE_BYTES).memory
    return memory.narrow(0, padding * _PLACE_BYTES, size).view(like.dtype).view(count, rows, -1)


def meet_empty(group: Group, like: torch.Tensor) -> None:
    """A rank with nothing to exchange must still learn whether the others agree."""
    _take(group, like.device, 0).allocator._meet(_EMPTY)


def _take(group: Group, device: torch.device, size: int) -> _Workspace:
    """For work on the current stream."""
    held, capturing = _workspaces.get((group, device)), is_capturing(device)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" and not capturing else None
    if held and held.stream and stream and held.stream != stream:
        stream.wait_stream(held.stream)
    if held is None or held.allocator.size < size:
        if capturing:
            raise ArgumentError(
                f"The workspace must grow to {size:,} bytes, which it cannot do while a CUDA graph "
                "is captured. Call the op once with these shapes first."
            )
        held = _grow(group, device, size, held)
    held.in_a_graph |= capturing
    held.stream = stream or held.stream
    return held


def _grow(group: Group, device: torch.device, size: int, old: _Workspace | None) -> _Workspace:
    """Collective. A rank that is not growing would leave the others waiting on the host, so they
    first meet where it is."""
    if old:
        old.allocator._meet(_GROWING)
        if not old.in_a_graph:
            _workspaces.pop((group, device)).allocator.close()
        elif device.type == "cuda":
            torch.cuda.synchronize(device)
    for key in [key for key in _workspaces if key[0].is_destroyed]:
        if not _workspaces[key].in_a_graph:
            _workspaces.pop(key).allocator._forget()
    allocator = Allocator(size, device, group)
    new = _workspaces[group, device] = _Workspace(
        allocator, tensor(size, torch.uint8, allocator=allocator)
    )
    return new
