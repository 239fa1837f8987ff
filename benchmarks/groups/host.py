"""The time that Python spends in one direct call, against torch.mm."""

import functools
from collections.abc import Iterator

import torch

from benchmarks import timing
from benchmarks.groups.gemm import check_products, operands
from benchmarks.results import Cases, Result

ROUNDS = 40
SIZE = 256


def measure(
    case: str, inference: bool, requires_grad: bool, device: str = "cuda"
) -> Iterator[Result]:
    a, b = (t.requires_grad_(requires_grad) for t in operands("nt", SIZE, SIZE, SIZE, device))
    contenders: timing.Contenders = {
        "TileScale": lambda: torch.ops.tilescale.gemm(a, b),
        "torch.mm": lambda: torch.mm(a, b),
    }
    with torch.inference_mode(inference):
        check_products(contenders, a, b)
        times = timing.compare_host(contenders, ROUNDS)
    ours = times.pop("TileScale")
    yield Result(case, "µs", ours, times, note=f"{ours / times['torch.mm']:.2f} times torch.mm's")


CASES: Cases = {
    "inference_mode": functools.partial(measure, inference=True, requires_grad=False),
    "grad mode": functools.partial(measure, inference=False, requires_grad=False),
    "grad mode, requires_grad": functools.partial(measure, inference=False, requires_grad=True),
}
