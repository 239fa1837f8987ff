"""Users' tile programs: what the chooser is worth on them, and how long it takes to choose."""

import functools
import importlib
import os
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import torch

import torch_tilescale
from benchmarks import timing
from benchmarks.checks import PRODUCT_TOLERANCE, check
from benchmarks.results import Cases, Result

ROUNDS = 30
PROGRAMS = {
    "matmul": (8192, 6144, 4096),
    "shared_operand": (8192, 8192, 2048),
    "dequantize": (8192, 4096, 4096),
    "chained": (65536, 4096, 128),
}


def measure(
    case: str, name: str, sizes: tuple[int, int, int], device: str = "cuda"
) -> Iterator[Result]:
    example = importlib.import_module(f"examples.{name}")
    program, inputs = example.program(*sizes), example.inputs(*sizes, device)
    compile_program = functools.partial(torch_tilescale.compile, program, out_idx=-1)
    with tempfile.TemporaryDirectory(prefix="tilescale-benchmark-") as cache:
        with mock.patch.dict(os.environ, TILESCALE_CACHE_DIR=cache):
            start = time.perf_counter()
            chosen = compile_program()
            choosing = time.perf_counter() - start
            measured = compile_program(autotune=True)
            start = time.perf_counter()
            measured(*inputs)
            measuring = time.perf_counter() - start
    plain = compile_program(pass_configs={"tl.disable_warp_specialized": True})
    contenders: timing.Contenders = {
        "chosen": lambda: chosen(*inputs),
        "measured": lambda: measured(*inputs),
        "not specialized": lambda: plain(*inputs),
        "eager": lambda: example.reference(*inputs),
    }
    expected = example.reference(*(x.float() if x.is_floating_point() else x for x in inputs))
    for contender, call in contenders.items():
        actual = call()
        assert isinstance(actual, torch.Tensor)
        check(contender, actual, expected, 2 * PRODUCT_TOLERANCE)
    times = timing.compare(contenders, ROUNDS)
    yield Result(case, "µs", times.pop("chosen"), times)
    yield Result(f"{name}: choosing and printing", "s", choosing)
    yield Result(f"{name}: measured choice", "s", measuring)


CASES: Cases = {
    f"{name} {'x'.join(map(str, sizes))}": functools.partial(measure, name=name, sizes=sizes)
    for name, sizes in PROGRAMS.items()
}
