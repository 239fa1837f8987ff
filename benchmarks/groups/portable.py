"""A user's plain GEMM for sm_80, named M×N×K, against Triton with the same instructions."""

import functools
import importlib.util
from collections.abc import Iterator

import torch

import torch_tilescale
from benchmarks import timing
from benchmarks.groups.gemm import PROBLEMS, ROUNDS, check_products
from benchmarks.results import Cases, Result
from examples import matmul

# Each tile, with the warps and stages that Triton is given for it.
TILES = {(128, 256, 64): (8, 3), (128, 128, 64): (4, 3), (128, 128, 32): (4, 4)}
# What mma.sync can reach of wgmma's rate, which stands in where Triton cannot be kept from it.
SHARE_OF_CUBLAS = 0.6


def measure(case: str, m: int, n: int, k: int, device: str = "cuda") -> Iterator[Result]:
    x, w = matmul.inputs(m, n, k, device)
    contenders: timing.Contenders = {"cuBLAS": lambda: torch.mm(x, w.T)}
    for tile, options in TILES.items():
        name = "x".join(map(str, tile))
        kernel = torch_tilescale.compile(matmul.program(m, n, k, *tile), -1, target="sm_80")
        contenders[f"ours {name}"] = functools.partial(kernel, x, w)
        if device == "cuda" and importlib.util.find_spec("triton"):
            from benchmarks.triton_gemm import without_wgmma

            if peer := without_wgmma(x, w, tile, *options):
                contenders[f"Triton {name}"] = peer
    check_products(contenders, x, w.T)
    times = timing.compare(contenders, ROUNDS)
    ours, theirs = ([t for name, t in times.items() if side in name] for side in ("ours", "Triton"))
    scaled = {f"{SHARE_OF_CUBLAS} of cuBLAS": times["cuBLAS"] / SHARE_OF_CUBLAS}
    note = ", ".join(f"{name} {time:.0f}" for name, time in times.items())
    yield Result(case, "µs", min(ours), {"Triton": min(theirs)} if theirs else scaled, note=note)


CASES: Cases = {
    f"{m}x{n}x{k}": functools.partial(measure, m=m, n=n, k=k)
    for layout, m, n, k in PROBLEMS
    if layout == "nt" and m >= 4096
}
