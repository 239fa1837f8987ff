"""Programs as a user writes them, with good tiles and no schedule, against cuBLAS and cuDNN."""

# A tile program's annotations are values.
# mypy: disable-error-code="valid-type, index"

import functools
import inspect
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from benchmarks import timing
from benchmarks.groups import attention, gemm
from benchmarks.processes import in_new_process
from benchmarks.results import Cases, Result
from examples.flash_attention import flash_attention

TILE = (128, 256, 64)
PRODUCTS = [problem for problem in gemm.PROBLEMS if min(problem[1:]) >= 4096]
ATTENTION = [problem for problem in attention.FORWARD if problem.head_size == 128]
# The example asks for fast maths, as most attention programs do.
_PROGRAMS = {"": flash_attention, ", exact exp2": ts.jit(inspect.unwrap(flash_attention))}


def product(m: int, n: int, k: int, flip_a: bool, flip_b: bool) -> Any:
    """A flipped operand is stored transposed."""
    (tile_m, tile_n, tile_k), order_a, order_b = TILE, -1 if flip_a else 1, -1 if flip_b else 1

    @T.prim_func
    def plain(
        a: T.Tensor((m, k)[::order_a], T.bfloat16),
        b: T.Tensor((k, n)[::order_b], T.bfloat16),
        out: T.Tensor((m, n), T.bfloat16),
    ) -> None:
        with T.Kernel(T.ceildiv(m, tile_m), T.ceildiv(n, tile_n)) as (x, y):
            a_tile = T.alloc_shared((tile_m, tile_k)[::order_a], T.bfloat16)
            b_tile = T.alloc_shared((tile_k, tile_n)[::order_b], T.bfloat16)
            acc = T.alloc_fragment((tile_m, tile_n), T.float32)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, tile_k)):
                T.copy(a[(x * tile_m, step * tile_k)[::order_a]], a_tile)
                T.copy(b[(step * tile_k, y * tile_n)[::order_b]], b_tile)
                T.gemm(a_tile, b_tile, acc, flip_a, flip_b)
            T.copy(acc, out[x * tile_m, y * tile_n])

    return plain


def measure_gemm(
    case: str, layout: str, m: int, n: int, k: int, device: str = "cuda"
) -> Iterator[Result]:
    a, b = gemm.operands(layout, m, n, k, device)
    flips = layout[0] == "t", layout[1] == "t"
    kernel = ts.compile(product(m, n, k, *flips), out_idx=-1)
    stored = [x.T if flip else x for x, flip in zip((a, b), flips, strict=True)]
    contenders: timing.Contenders = {
        "TileScale": lambda: kernel(*stored),
        "cuBLAS": lambda: torch.mm(a, b),
    }
    gemm.check_products(contenders, a, b)
    times = timing.compare(contenders, gemm.ROUNDS)
    ours = times.pop("TileScale")
    yield Result(case, "µs", ours, times, note=f"{2e-6 * m * n * k / ours:.0f} TFLOP/s")


def measure_attention(
    case: str, problem: attention.Problem, program: Any, device: str = "cuda"
) -> Iterator[Result]:
    q, k, v = (x.contiguous() for x in attention.operands(problem, device)[:3])
    expected = attention.reference(q, k, v, problem.causal, None)
    calls: timing.Contenders = {}
    for name, function in (attention.CONTENDERS | {"TileScale": program}).items():
        attention.check_heads(name, [function(q, k, v, problem.causal)], expected)
        calls[name] = functools.partial(function, q, k, v, problem.causal)
    times = timing.compare(calls, attention.ROUNDS)
    ours = times.pop("TileScale")
    yield Result(case, "µs", ours, times, note=f"{1e-6 * problem.flops / ours:.0f} TFLOP/s")


def _seconds_to_build() -> dict[str, float]:
    """From the Python function to a cubin. Importing the language has already loaded TVM."""
    sizes = {"batch": 4, "heads": 16, "key_heads": 16, "length": 4096, "dim": 128}
    builders: dict[str, Callable[[], Any]] = {
        "GEMM": lambda: ts.compile(product(4096, 4096, 4096, False, True)),
        "flash attention": lambda: flash_attention.compile(**sizes),
    }
    seconds = {}
    for name, build in builders.items():
        start = time.perf_counter()
        build().get_cubin()
        seconds[name] = time.perf_counter() - start
    return seconds


def measure_building(case: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="tilescale-benchmark-") as cache:
        for name, seconds in in_new_process(cache, _seconds_to_build).items():
            yield Result(f"{case} the {name}", "s", seconds, note="with an empty cache")


CASES: Cases = {
    **{
        f"GEMM {layout} {m}x{n}x{k}": functools.partial(measure_gemm, layout=layout, m=m, n=n, k=k)
        for layout, m, n, k in PRODUCTS
    },
    **{
        f"attention {problem.name}{label}": functools.partial(
            measure_attention, problem=problem, program=program
        )
        for label, program in _PROGRAMS.items()
        for problem in ATTENTION
    },
    "building": measure_building,
}
