"""Symmetric memory and meshes, over `torch.distributed`."""

from torch_tilescale.distributed.allocator import Allocator, get_allocator, tensor
from torch_tilescale.distributed.groups import loopback
from torch_tilescale.distributed.host import do_bench, init_dist, perf_fn
from torch_tilescale.distributed.kernels import set_signal, wait_eq
from torch_tilescale.distributed.meshes import mesh_info, mesh_shape, symmetric_shard

__all__ = [
    "Allocator",
    "do_bench",
    "get_allocator",
    "init_dist",
    "loopback",
    "mesh_info",
    "mesh_shape",
    "perf_fn",
    "set_signal",
    "symmetric_shard",
    "tensor",
    "wait_eq",
]
