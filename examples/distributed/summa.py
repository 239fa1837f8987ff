"""SUMMA: A, B and C are cut both ways over a mesh. For its part of C, each rank reads A's tiles
from its row of the mesh, and B's from its column."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import torch_tilescale as ts
import torch_tilescale.language as T
from examples.distributed import run
from torch_tilescale import distributed

TILE = 64


def program(mesh: dict[str, int], a_info: dict[str, Any], b_info: dict[str, Any]) -> Any:
    functions = T.mesh_tensor_functions(mesh)
    annotate, copy = functions["annotate_mesh_tensor_info"], functions["mesh_tensor_copy"]
    (M, K), (_, N) = a_info["global_shape"], b_info["global_shape"]
    policy, grid = T.MeshShardingPolicy(y=0, x=1), (mesh["y"], mesh["x"])
    A, B, C = (T.MeshTensor(shape, policy, grid, T.bfloat16) for shape in ((M, K), (K, N), (M, N)))
    down, across = (size // TILE for size in C.shape)

    @T.prim_func
    def summa(a: A, b: B, c: C) -> None:
        annotate({a: a_info, b: b_info, c: a_info})
        with T.Kernel(down, across) as (i, j):
            a_tile = T.alloc_shared((TILE, TILE), T.bfloat16)
            b_tile = T.alloc_shared((TILE, TILE), T.bfloat16)
            acc = T.alloc_fragment((TILE, TILE), T.float32)
            row = T.get_rank() // mesh["x"] * down + i
            column = T.get_rank() % mesh["x"] * across + j
            T.clear(acc)
            for k in T.Pipelined(K // TILE):
                copy(a, a_tile, src_coord=(row, k))
                copy(b, b_tile, src_coord=(k, column))
                T.gemm(a_tile, b_tile, acc)
            copy(acc, c, dst_coord=(row, column))  # Proved local, so c need not be symmetric.

    return summa


def main(device: str) -> None:
    ranks = dist.get_world_size()
    rows = max(n for n in range(1, ranks + 1) if ranks % n == 0 and n * n <= ranks)
    mesh = init_device_mesh(device, (rows, ranks // rows))
    a, b = torch.randn(2, TILE * ranks, TILE * ranks).to(device, torch.bfloat16)

    def cut(matrix: torch.Tensor) -> DTensor:
        return distribute_tensor(matrix, mesh, [Shard(0), Shard(1)], src_data_rank=None)

    allocator, operands = ts.get_allocator(2**22, device), [cut(a), cut(b)]
    infos = [distributed.mesh_info(operand, (TILE, TILE)) for operand in operands]
    kernel = ts.compile(program(distributed.mesh_shape(mesh), *infos), out_idx=2, compile_once=True)
    shards = [distributed.symmetric_shard(operand, allocator) for operand in operands]
    allocator.barrier()
    wanted = cut(a.float() @ b.float()).to_local()
    torch.testing.assert_close(kernel(*shards).float(), wanted, rtol=0.01, atol=0.01)
    allocator.close()


if __name__ == "__main__":
    run(main)
