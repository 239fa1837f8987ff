"""`do_bench`: how long a function keeps the GPU busy."""

import functools
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_tilescale import _torch_private
from torch_tilescale.runtime.errors import ArgumentError

_Call = Callable[[], object]
_SUMMARIES: dict[str, Callable[[Sequence[float]], Any]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
    "all": list,
}
_FLUSH_BYTES = 256 << 20  # Several times a GPU's L2.
_TRIAL_RUNS = 5
_MOST_RUNS = 10_000
_MARKER = "spin_kernel"  # What pause_gpu launches.

_log = logging.getLogger(__name__)


def do_bench(
    fn: _Call,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    backend: str = "event",
    return_mode: str = "mean",
) -> Any:
    """Milliseconds for one call from a cold L2, after `warmup` ms of calls and over `rep` ms.

    `_n_warmup` and `_n_repeat` give counts instead. "event" times each call between CUDA events,
    "cudagraph" does so for replays of it, and "cupti" adds up its kernels' own times.
    """
    if backend not in _BACKENDS or return_mode not in _SUMMARIES:
        raise ArgumentError(
            f"do_bench was given backend={backend!r} and return_mode={return_mode!r}; the backends "
            f"are {[*_BACKENDS]}, and the modes {[*_SUMMARIES]}."
        )
    fn()
    if torch.cuda.is_available():
        flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda").sum
        began = time.perf_counter()
        _between_events(fn, flush, _TRIAL_RUNS)
        each = (time.perf_counter() - began) * 1e3 / _TRIAL_RUNS
        measure = functools.partial(_BACKENDS[backend], fn, flush)
    else:
        _warn_of_no_gpu()
        measure = functools.partial(_on_host, fn)
        (each,) = measure(1)
    for _ in range(_n_warmup or min(int(warmup / each), _MOST_RUNS)):
        fn()
    times = measure(_n_repeat or min(max(int(rep / each), 1), _MOST_RUNS))
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found


@functools.cache
def _warn_of_no_gpu() -> None:
    _log.warning("There is no GPU, so do_bench gives the host's time, which says nothing of one.")


def _on_host(fn: _Call, runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        began = time.perf_counter_ns()
        fn()
        times.append(max(time.perf_counter_ns() - began, 1) / 1e6)
    return times


def _between_events(fn: _Call, flush: _Call, runs: int) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in events:
        flush()
        start.record()
        fn()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _replayed(fn: _Call, flush: _Call, runs: int) -> list[float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn()
    return _between_events(graph.replay, flush, runs)


def _by_cupti(fn: _Call, flush: _Call, runs: int) -> list[float]:
    """The GPU's work, in order, is divided into calls at each marker. A flush comes before each
    call's first marker, and after its second."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(runs):
            flush()
            _torch_private.pause_gpu(1)
            fn()
            _torch_private.pause_gpu(1)
        torch.cuda.synchronize()
    work = [e for e in profile.events() if e.device_type.name == "CUDA"]
    spans = [0.0]
    for event in sorted(work, key=lambda event: event.time_range.start):
        if _MARKER in event.name:
            spans.append(0.0)
        else:
            spans[-1] += event.time_range.elapsed_us() / 1e3
    if len(spans) == 2 * runs + 1:
        return spans[1::2]
    _log.warning("CUPTI did not record all of the GPU's work, so do_bench uses events instead.")
    return _between_events(fn, flush, runs)


_BACKENDS = {"event": _between_events, "cudagraph": _replayed, "cupti": _by_cupti}
