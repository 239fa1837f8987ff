"""GPT-2's output layer, whose rows are no multiple of 16 bytes. Inductor pads them."""

import functools
from collections.abc import Iterator

import torch

from benchmarks import timing
from benchmarks.checks import count_products
from benchmarks.groups.gemm import check_products, operands
from benchmarks.results import Cases, Result

ROUNDS = 30


def _linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


def measure(case: str, m: int, n: int, k: int, device: str = "cuda") -> Iterator[Result]:
    a, b = operands("nt", m, n, k, device)
    weight = b.T.contiguous()
    contenders: timing.Contenders = {
        "direct op": lambda: torch.ops.tilescale.gemm(a, b),
        "backend": functools.partial(torch.compile(_linear, backend="tilescale"), a, weight),
        "Inductor": functools.partial(torch.compile(_linear), a, weight),
        "eager": lambda: _linear(a, weight),
    }
    check_products(contenders, a, b)
    times = timing.compare(contenders, ROUNDS)
    peers = {name: times[name] for name in ("Inductor", "eager")}
    for name in ("direct op", "backend"):
        yield Result(f"{case}, {name}", "µs", times[name], peers, *count_products(contenders[name]))


CASES: Cases = {"nt 8192x50257x768": functools.partial(measure, m=8192, n=50257, k=768)}
