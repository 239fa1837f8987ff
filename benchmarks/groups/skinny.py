"""The GEMMs of decoding: few rows on large weights, named M×N×K.

Only the first cases have cuBLAS as a peer, and so count in the group's mean. The notes of all give
what decides the defaults: each way to split K, and each setting of dependent launch.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from unittest import mock

import torch

from benchmarks import timing
from benchmarks.checks import PRODUCT_TOLERANCE, check
from benchmarks.groups.gemm import ROUNDS, check_products, operands
from benchmarks.results import Cases, Result
from torch_tilescale.ops.gemm import clear_plans, kernels, plans
from torch_tilescale.ops.gemm.splits import rival_tiles
from torch_tilescale.ops.gemm.tiles import Tile, tiles_for
from torch_tilescale.runtime import dependent_launch

LARGE = ((14336, 4096), (4096, 14336))
SMALL = ((4096, 4096), (2048, 8192), (1024, 4096), (768, 3072))
LAYERS = 4
SETTINGS = {"off": "0", "dependent launch": "1", "with prefetch": "prefetch"}


def _note(times: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {time:.1f}" for name, time in times.items())


def measure(
    case: str, m: int, n: int, k: int, counts: bool = False, device: str = "cuda"
) -> Iterator[Result]:
    a, b = operands("nt", m, n, k, device)
    problem = plans.problem_of(a, b)
    assert problem

    def by(tiles: tuple[Tile, ...]) -> Callable[[], torch.Tensor]:
        kernel = kernels.select(problem, tiles)

        def call() -> torch.Tensor:
            kernel(a[None], b.T[None], c := a.new_empty(1, m, n))
            return c[0]

        return call

    choices = (tiles_for(problem), *zip(rival_tiles(problem)))
    contenders: timing.Contenders = {
        "TileScale": lambda: torch.ops.tilescale.gemm(a, b),
        "cuBLAS": lambda: torch.mm(a, b),
        **{kernels.choose(problem, tiles).program: by(tiles) for tiles in choices},
    }
    check_products(contenders, a, b)
    times = timing.compare(contenders, ROUNDS)
    ours, peers = times.pop("TileScale"), {"cuBLAS": times.pop("cuBLAS")} if counts else {}
    yield Result(case, "µs", ours, peers, note=f"{kernels.choose(problem).program}; {_note(times)}")


def _graphed(run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Replays what `run` launches now. On the emulator, only its result is kept."""
    result = run()
    if not result.is_cuda:
        return lambda: result
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def measure_chain(
    case: str, m: int, width: int, hidden: int, device: str = "cuda"
) -> Iterator[Result]:
    """Up and down projections in a CUDA graph, each of which reads the last one's result."""
    x = torch.randn(m, width, device=device, dtype=torch.bfloat16)
    shapes = [(hidden, width), (width, hidden)] * LAYERS
    weights = [(torch.randn(n, k, device=device) / k**0.5).to(x.dtype).T for n, k in shapes]
    graphs = {"cuBLAS": _graphed(lambda: functools.reduce(torch.mm, weights, x))}
    for name, setting in SETTINGS.items():
        with mock.patch.dict(os.environ, {dependent_launch.VARIABLE: setting}):
            clear_plans()
            graphs[name] = _graphed(lambda: functools.reduce(torch.ops.tilescale.gemm, weights, x))
    clear_plans()

    expected = functools.reduce(lambda y, weight: y @ weight.float(), weights, x.float())
    for name, replay in graphs.items():
        check(name, replay(), expected, PRODUCT_TOLERANCE * len(weights))
    for name in SETTINGS:
        check(name, graphs[name](), graphs["off"]().float(), tolerance=0)
    times = timing.compare(dict(graphs), ROUNDS)
    yield Result(case, "µs", times.pop("off"), note=_note(times))


CASES: Cases = {
    **{
        f"nt {m}x{n}x{k}": functools.partial(measure, m=m, n=n, k=k, counts=True)
        for n, k in LARGE
        for m in (1, 16, 128)
    },
    **{
        f"split {m}x{n}x{k}": functools.partial(measure, m=m, n=n, k=k)
        for shapes, rows in ((LARGE, (32, 64)), (SMALL, (1, 32, 64, 128)))
        for n, k in shapes
        for m in rows
    },
    **{
        f"chain of {2 * LAYERS}, {m}x{hidden}x{width}": functools.partial(
            measure_chain, m=m, width=width, hidden=hidden
        )
        for width, hidden in ((4096, 14336), (2048, 8192), (768, 3072))
        for m in (1, 16)
    },
}
