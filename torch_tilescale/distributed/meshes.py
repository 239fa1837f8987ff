"""From a DTensor's mesh and placements to the tile language's mesh tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from torch_tilescale.distributed.allocator import Allocator, tensor
from torch_tilescale.runtime.errors import ArgumentError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def mesh_shape(mesh: "DeviceMesh") -> dict[str, int]:
    """For `T.mesh_tensor_functions`. The mesh's last dimension is "x", and one before it "y"."""
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise ArgumentError(f"This takes a DeviceMesh, and got a {type(mesh).__name__}.")
    if mesh.ndim > 2:
        raise ArgumentError(f"The mesh has {mesh.ndim} dimensions; it can have one or two.")
    return {"x": mesh.shape[-1], "y": mesh.shape[0] if mesh.ndim == 2 else 1}


def _sharding(source: "DTensor") -> dict[str, int | None]:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if not isinstance(source, DTensor):
        raise ArgumentError(f"This takes a DTensor, and got a {type(source).__name__}.")
    mesh_shape(source.device_mesh)
    sharding: dict[str, int | None] = {"x": None, "y": None}
    for axis, placement in zip("xy", source.placements[::-1], strict=False):
        if type(placement) is Shard:
            sharding[axis] = placement.dim % source.ndim
        elif type(placement) is not Replicate:
            raise ArgumentError(
                f"The placement {placement!r} must be Shard or Replicate; redistribute it."
            )
    return sharding


def mesh_info(source: "DTensor", block_shape: Sequence[int]) -> dict[str, Any]:
    """For `annotate_mesh_tensor_info`, on the tensor that `symmetric_shard` gives."""
    return {
        "sharding": _sharding(source),
        "block_shape": tuple(block_shape),
        "program_id": None,
        "global_shape": tuple(source.shape),
    }


def symmetric_shard(source: "DTensor", allocator: Allocator) -> torch.Tensor:
    """A symmetric copy of this rank's shard, padded with zeros to the largest shard's shape.
    Peers may read it after `allocator.barrier()`."""
    sharding, shape = _sharding(source), list(source.shape)
    for axis, parts in mesh_shape(source.device_mesh).items():
        if (dim := sharding[axis]) is not None:
            shape[dim] = -(-shape[dim] // parts)
    shard: torch.Tensor = tensor(shape, source.dtype, allocator=allocator)
    in_mesh, processes = source.device_mesh.mesh.flatten().tolist(), allocator._group.processes
    in_group = dist.get_process_group_ranks(processes) if processes else "a loopback"
    if in_mesh != in_group:
        raise ArgumentError(
            f"The mesh has the ranks {in_mesh}, and the allocator's group {in_group}."
        )
    own = source.to_local().detach()
    shard.zero_()[tuple(map(slice, own.shape))] = own
    return shard
