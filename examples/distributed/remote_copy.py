"""Each rank reads the next one's matrix, tile by tile."""

import torch
import torch.distributed as dist

import torch_tilescale as ts
import torch_tilescale.language as T
from examples.distributed import run

ROWS, COLUMNS = 200, 256


@T.prim_func
def fetch(x: T.Tensor((ROWS, COLUMNS)), y: T.Tensor((ROWS, COLUMNS))) -> None:
    with T.Kernel(T.ceildiv(ROWS, 32)) as block:
        tile = T.alloc_shared((32, COLUMNS), T.float32)
        T.copy(x[block * 32, 0], tile, src_pe=(T.get_rank() + 1) % T.get_num_ranks())
        T.copy(tile, y[block * 32, 0])


def main(device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    everyones = torch.randn(ranks, ROWS, COLUMNS).to(device)
    kernel = ts.compile(fetch, out_idx=1, compile_once=True)
    allocator = ts.get_allocator(2**20, device)
    x = ts.tensor((ROWS, COLUMNS), torch.float32, allocator=allocator).copy_(everyones[rank])
    allocator.barrier()  # Every rank has filled its x.
    torch.testing.assert_close(kernel(x), everyones[(rank + 1) % ranks])
    allocator.close()


if __name__ == "__main__":
    run(main)
