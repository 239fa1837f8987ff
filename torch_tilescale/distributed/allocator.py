"""Symmetric tensors: each rank carves the same ones from a heap that the others can reach."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_tilescale import _torch_private
from torch_tilescale.distributed import kernels
from torch_tilescale.distributed.groups import Group, group_of, loopback
from torch_tilescale.distributed.mapping import map_everywhere
from torch_tilescale.lowering.peer_arguments import COUNTER_COUNT, MAX_RANKS
from torch_tilescale.runtime import peers
from torch_tilescale.runtime.errors import ArgumentError

_ALIGNMENT = 256
# A heap starts with its table of distances, the state of its barrier, and an exchange's counters.
_MEETINGS, _WORDS, _COUNTERS = 768, 1024, 2048
_HEADER = _COUNTERS + 4 * COUNTER_COUNT


class Allocator:
    """Making one and closing it are collective. Tensors are never freed one by one."""

    def __init__(self, size: int, device: torch.device, group: Group) -> None:
        self.size, self.device, self._group = size, device, group
        self._used, total = _HEADER, _HEADER + size
        with torch.inference_mode(False):
            self._views = map_everywhere(total, device, group)
            own, starts = self._views[group.rank], tuple(view.data_ptr() for view in self._views)
            distances = [0, *(start - own.data_ptr() for start in starts)]
            own[:_HEADER].zero_()
            own[: 8 * len(distances)].view(torch.int64).copy_(torch.tensor(distances, device="cpu"))
            words = own[_WORDS:_COUNTERS].view(torch.int64).view(2, MAX_RANKS)
            counters = own[_COUNTERS:_HEADER].view(torch.int32)
            held = own[_MEETINGS : _MEETINGS + 8].view(torch.int64)
        self._state: tuple[torch.Tensor, ...] = words, held, counters
        addresses = own.data_ptr(), counters.data_ptr()
        self._heap = peers.Heap(group.name, group.rank, starts, total, *addresses, self._meet)
        peers.open_heaps.append(self._heap)
        self._settle()  # No peer may signal a header that is still to be cleared.

    def barrier(self) -> None:
        """Later work on the current stream sees all that any rank queued on its own before this."""
        peers.stay_out_of_graphs()
        self._meet(0)

    def _meet(self, purpose: int) -> None:
        self._require_open()
        kernels.meet(self._state, purpose)

    def close(self) -> None:
        """No kernel can reach a peer through this heap afterwards."""
        if self._heap in peers.open_heaps:
            self._settle()
            self._forget()

    def _forget(self) -> None:
        peers.open_heaps.remove(self._heap)
        self._views, self._state = [], ()

    def _settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._group.gathered(None)

    def _require_open(self) -> None:
        if not self._views:
            raise ArgumentError("This allocator is closed.")

    def _carve(self, shape: Sequence[int], dtype: torch.dtype) -> list[torch.Tensor]:
        self._require_open()
        if len(set(asked := self._group.gathered((tuple(shape), dtype)))) > 1:
            raise ArgumentError(
                f"A symmetric tensor must be alike on all ranks, and they ask for {asked}. Give "
                "uneven shards the largest one's shape."
            )
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if size > (left := max(_HEADER + self.size - start, 0)):
            raise ArgumentError(
                f"A tensor of shape {tuple(shape)} needs {size:,} bytes, and the allocator has "
                f"{left:,} of its {self.size:,} left."
            )
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        # With one storage for all, autograd would see false writes, Inductor would copy one of two
        # written tensors, and saving one would save the heap.
        layout = 0, shape, torch.empty(shape, device="meta").stride()
        parts = {v.data_ptr(): v.untyped_storage()[start : start + size] for v in self._views}
        return [  # A loopback's ranks share their part, so that torch knows them for aliases.
            view.new_empty(0, dtype=dtype).set_(parts[view.data_ptr()], *layout)
            for view in self._views
        ]


_torch_private.hide_from_dynamo(Allocator.barrier)


def device_of(device: Any) -> torch.device:
    device = torch.device(device)
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    if device.type != "cpu":
        raise ArgumentError(f"device is {device}; it must be a GPU that is here, or cpu.")
    return torch.device("cpu")


def get_allocator(
    size: int = 2**30,
    device: Any = "cuda",
    is_distributed: bool = True,
    local_rank: int = 0,
    num_local_ranks: int = 1,
    group: object = None,
    use_vmm: bool | None = None,
    mcast_size: int | None = None,
) -> Allocator:
    """A heap of `size` bytes on each rank of `group`, which is the default one if not given.

    The group knows its ranks and torch picks the mapping, so `local_rank`, `num_local_ranks` and
    `use_vmm` change nothing.
    """
    if type(size) is not int or size < 0:
        raise ArgumentError(f"size is {size!r}; it must be a count of bytes.")
    if mcast_size:
        raise ArgumentError("mcast_size asks for multicast memory, which TileScale does not use.")
    return Allocator(size, device_of(device), group_of(group if is_distributed else loopback(1)))


def tensor(
    shape: int | Sequence[int],
    dtype: Any,
    device: Any = None,
    allocator: Allocator | None = None,
    return_peers: bool | None = None,
) -> Any:
    """An uninitialized tensor, symmetric if it has an `allocator`. It is then collective: every
    rank must make the same one. With `return_peers`, a list of each rank's."""
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    kind = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(kind, torch.dtype) or not all(type(n) is int and n >= 0 for n in sizes):
        raise ArgumentError(f"A tensor cannot have the shape {shape!r} and the dtype {dtype!r}.")
    if allocator is None and not return_peers:
        return torch.empty(sizes, dtype=kind, device=device)
    if not isinstance(allocator, Allocator):
        raise ArgumentError(f"allocator is {allocator!r}; it must come from get_allocator.")
    if device is not None and device_of(device) != allocator.device:
        raise ArgumentError(f"device is {device}, and the allocator is on {allocator.device}.")
    everywhere = allocator._carve(sizes, kind)
    return everywhere if return_peers else everywhere[allocator._group.rank]
