"""Remote copies and the overlapped products on one GPU, with the rank as all its own peers.

Every byte and signal takes the path that it would between GPUs, but for NVLink. The products are
named M×N×K as one rank computes them. `benchmarks.across_gpus` has the same on several GPUs.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from benchmarks import timing
from benchmarks.checks import PRODUCT_TOLERANCE, check
from benchmarks.groups.gemm import ROUNDS, operands
from benchmarks.results import Cases, Result
from torch_tilescale.distributed import loopback

# The MLPs of Llama 3 70B and 8B on 8 ranks, and a square.
GATHERS = ((8192, 7168, 8192), (8192, 3584, 4096), (8192, 8192, 8192))
SCATTERS = ((8192, 8192, 3584), (8192, 4096, 1792), (8192, 8192, 8192))
TILES = {"run": (1, 8192), "tile": (64, 128)}


def _copier(shape: tuple[int, int], tile: tuple[int, int], remote: str | None) -> Any:
    matrix = T.Tensor(shape, T.bfloat16)

    @T.prim_func
    def copy(x: matrix, y: matrix, peer: T.int32) -> None:  # type: ignore[valid-type]
        with T.Kernel(T.ceildiv(shape[1], tile[1]), T.ceildiv(shape[0], tile[0])) as (j, i):
            held, at = T.alloc_shared(tile, T.bfloat16), (i * tile[0], j * tile[1])
            T.copy(x[at], held, src_pe=peer if remote == "get" else -1)  # type: ignore[index]
            T.copy(held, y[at], dst_pe=peer if remote == "put" else -1)  # type: ignore[index]

    return ts.compile(copy)


def measure_copy(
    case: str, shape: tuple[int, int], tile: tuple[int, int], device: str = "cuda"
) -> Iterator[Result]:
    allocator = ts.get_allocator(4 * shape[0] * shape[1] + 512, device, group=loopback(2))
    x, y = (ts.tensor(shape, torch.bfloat16, allocator=allocator) for _ in range(2))
    contenders: timing.Contenders = {
        remote or "local": functools.partial(_copier(shape, tile, remote), x, y, 1)
        for remote in (None, "get", "put")
    }
    for name, call in contenders.items():
        x.normal_()
        call()
        check(name, y, x.float(), tolerance=0)
    times = timing.compare(contenders, ROUNDS)
    allocator.close()
    for name in ("get", "put"):
        yield Result(f"{case}, {name}", "µs", times[name], {"local": times["local"]})


def measure_product(
    case: str, op: str, ranks: int, m: int, n: int, k: int, device: str = "cuda"
) -> Iterator[Result]:
    a, b = operands("nt", m, n, k, device)
    own = a
    if op == "all_gather_gemm":
        own = a[: m // ranks]
        a = own.repeat(ranks, 1)
    expected = a.float() @ b.float()
    if op == "gemm_reduce_scatter":
        expected = expected.unflatten(0, (ranks, -1)).sum(0)
    overlapped = functools.partial(getattr(torch.ops.tilescale, op), own, b, loopback(ranks))
    check(op, overlapped(), expected, PRODUCT_TOLERANCE)
    times = timing.compare(
        {op: overlapped, "plain": lambda: torch.ops.tilescale.gemm(a, b)}, ROUNDS
    )
    yield Result(case, "µs", times[op], {"plain GEMM": times["plain"]})


CASES: Cases = {
    **{
        f"copy 8192x{columns} by {name}s": functools.partial(
            measure_copy, shape=(8192, columns), tile=TILES[name]
        )
        for name, columns in (("run", 8192), ("tile", 8192), ("tile", 8200))
    },
    **{
        f"{op} {m}x{n}x{k}, {ranks} ranks": functools.partial(
            measure_product, op=op, ranks=ranks, m=m, n=n, k=k
        )
        for op, shapes in (("all_gather_gemm", GATHERS), ("gemm_reduce_scatter", SCATTERS))
        for m, n, k in shapes
        for ranks in (2, 8)
    },
}
