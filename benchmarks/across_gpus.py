"""The overlapped products beside NCCL plus cuBLAS, and torch's fused ops, on a GPU for each rank.

torchrun --standalone --nproc-per-node 8 -m benchmarks.across_gpus
"""

import os
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import report
from benchmarks.checks import PRODUCT_TOLERANCE, check
from benchmarks.groups.collective import GATHERS, SCATTERS
from benchmarks.groups.gemm import operands
from benchmarks.results import Group, Result
from torch_tilescale._torch_private.distributed import fused_products
from torch_tilescale.distributed import do_bench

ROUNDS, CALLS = 5, 20
_Contenders = dict[str, Callable[[], Any]]


def _gathering(a: torch.Tensor, b: torch.Tensor, group: str) -> _Contenders:
    own, whole = a[: len(a) // dist.get_world_size()], torch.empty_like(a)

    def in_turn() -> torch.Tensor:
        dist.all_gather_into_tensor(whole, own)
        return whole @ b

    return {
        "TileScale": lambda: torch.ops.tilescale.all_gather_gemm(own, b),
        "NCCL and cuBLAS": in_turn,
        "torch's fused op": lambda: fused_products().fused_all_gather_matmul(
            own, [b], 0, group, return_A=False
        )[1][0],
    }


def _scattering(a: torch.Tensor, b: torch.Tensor, group: str) -> _Contenders:
    def in_turn() -> torch.Tensor:
        out = a.new_empty(len(a) // dist.get_world_size(), b.shape[1])
        dist.reduce_scatter_tensor(out, a @ b)
        return out

    return {
        "TileScale": lambda: torch.ops.tilescale.gemm_reduce_scatter(a, b),
        "NCCL and cuBLAS": in_turn,
        "torch's fused op": lambda: fused_products().fused_matmul_reduce_scatter(
            a, b, "sum", 0, group
        ),
    }


def measure(op: str, m: int, n: int, k: int, device: str = "cuda") -> Result:
    """Collective. Each time is the slowest rank's."""
    torch.manual_seed(dist.get_rank())
    a, b = operands("nt", m, n, k, device)
    world: Any = dist.group.WORLD
    contenders = (_gathering if op == "all_gather_gemm" else _scattering)(a, b, world.group_name)
    if device != "cuda":
        del contenders["torch's fused op"]
    expected = contenders["NCCL and cuBLAS"]().float()
    for name, call in contenders.items():  # NCCL rounds at every rank.
        check(name, call(), expected, PRODUCT_TOLERANCE * dist.get_world_size())
    contenders["GEMM alone"] = lambda: a @ b
    rounds = [
        {name: do_bench(f, 2, CALLS) for name, f in contenders.items()} for _ in range(ROUNDS)
    ]
    times = {name: 1000 * statistics.median(each[name] for each in rounds) for name in contenders}
    ours, note = times.pop("TileScale"), f"cuBLAS alone: {times.pop('GEMM alone'):.0f}"
    return Result(f"{op} {m}x{n}x{k}", "µs", ours, times, note=note)


def _results() -> Iterator[Result]:
    for op, shapes in (("all_gather_gemm", GATHERS), ("gemm_reduce_scatter", SCATTERS)):
        yield from (measure(op, *shape) for shape in shapes)


def main() -> None:
    if not 2 <= int(os.environ.get("LOCAL_WORLD_SIZE", 0)) <= torch.cuda.device_count():
        raise SystemExit(f"This needs two ranks or more, with a GPU each.\n{__doc__}")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    group = Group("across GPUs", list(_results()))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} × {torch.cuda.get_device_name()}\n{report.table(group)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
