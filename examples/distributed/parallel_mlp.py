"""An MLP whose hidden units are split over the ranks, and whose tokens are split outside it."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_tilescale  # noqa: F401  # Registers the ops.
from examples.distributed import run


def mlp(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> Any:
    hidden = F.silu(torch.ops.tilescale.all_gather_gemm(x, up.T))
    return torch.ops.tilescale.gemm_reduce_scatter(hidden, down.T)


def main(device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shapes = (32 * ranks, 64), (48 * ranks, 64), (64, 48 * ranks)
    x, up, down = whole = [(torch.randn(s) / 4).to(device).requires_grad_() for s in shapes]
    wanted = F.silu(x @ up.T) @ down.T
    wanted.square().sum().backward()

    def shards(tensors: list[Any]) -> list[torch.Tensor]:
        return [t.chunk(ranks, dim)[rank] for t, dim in zip(tensors, (0, 0, 1, 0), strict=False)]

    own = [shard.detach().bfloat16().requires_grad_() for shard in shards(whole)]
    out = mlp(*own)
    out.square().sum().backward()
    exact = shards([*(t.grad for t in whole), wanted])
    for got, expected in zip([*(t.grad for t in own), out], exact, strict=True):
        assert got is not None and (got - expected).norm() < 0.02 * expected.norm()


if __name__ == "__main__":
    run(main)
