"""Makes sure that a contender is right, and that it is what its name says, before it is timed."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

OUR_PRODUCTS = ("tilescale::gemm", "tilescale::_gemm_out")
OUR_FUSED_PRODUCTS = ("tilescale::_fused_gemm", "tilescale::_gemms")
TORCH_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
# Rounding to bf16 moves a value by up to 2**-8 of itself.
PRODUCT_TOLERANCE = 2**-7


class Products(NamedTuple):
    taken: int
    left: int


class Attention(NamedTuple):
    forward: int
    backward: int
    masks_packed: int
    rules_marked: int


def check(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Raises unless every error is within `tolerance` times the largest expected value."""
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {actual.shape}, not {expected.shape}.")
    error = (actual.float() - expected).abs().max().item()
    limit = tolerance * expected.abs().max().item()
    if not error <= limit:  # A NaN fails too.
        raise AssertionError(
            f"{name} is wrong: its error is {error:.3g}; the limit is {limit:.3g}."
        )


def count_products(call: Callable[[], object]) -> Products:
    """The matrix products that one call runs on TileScale and on torch.

    Compile first: tracing calls the same ops, and would be counted.
    """
    with profile(activities=[ProfilerActivity.CPU], acc_events=True, record_shapes=True) as trace:
        call()
    taken, left = _fused_products(trace), 0
    for event in trace.events():
        caller = event.cpu_parent.name if event.cpu_parent else ""
        if not caller.startswith("tilescale::") and caller not in TORCH_PRODUCTS:
            taken += event.name in OUR_PRODUCTS
            left += event.name in TORCH_PRODUCTS
    return Products(taken, left)


def _fused_products(trace: profile) -> int:
    """One for each `b` of each fused call. Only the exported trace has the shapes in a list."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        trace.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    calls = (event for event in events if event.get("name") in OUR_FUSED_PRODUCTS)
    return sum(len(call["args"]["Input Dims"][1]) for call in calls)


def count_calls(call: Callable[[], object], ops: Sequence[str]) -> list[int]:
    """How often one call runs each of these ops of ours. Compile first, as for `count_products`."""
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        call()
    names = [e.name for e in trace.events() if not e.cpu_parent or e.cpu_parent.name != e.name]
    return [names.count(f"tilescale::{op}") for op in ops]


def count_attention(call: Callable[[], object]) -> Attention:
    ops = ("_attention_forward", "_attention_backward", "_pack_mask", "_mark_tiles")
    return Attention(*count_calls(call, ops))
