"""Times contenders against each other on the current GPU."""

import functools
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch

Contenders = dict[str, Callable[[], object]]

# Several times a Hopper GPU's L2, which is 50 to 60 MB.
FLUSH_BYTES = 256 << 20
# No Hopper GPU's clock is faster, so a pause lasts at least as long as was asked.
CYCLES_PER_SECOND = 2e9
SHORTEST_PAUSE = 200e-6
LONGEST_PAUSE = 0.1
ATTEMPTS = 4
# Few enough that the driver's launch queue never fills, which would make the host wait.
HOST_CALLS = 100


def compare(contenders: Contenders, rounds: int) -> dict[str, float]:
    """The median GPU time of one call of each contender, in microseconds, from a cold L2.

    A contender's first call, which may compile, is not timed.
    """
    pauses = {name: _warm_up(call) for name, call in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    waits_for_gpu = set()
    for name in _interleaved(list(contenders), rounds):
        for attempt in range(ATTEMPTS):
            microseconds, queued = _time_call(contenders[name], pauses[name] * 2**attempt)
            if queued or name in waits_for_gpu:
                break
        else:
            waits_for_gpu.add(name)
            warnings.warn(f"{name} waits for the GPU: its time includes the host's.", stacklevel=2)
        samples[name].append(microseconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def compare_host(contenders: Contenders, rounds: int) -> dict[str, float]:
    """The median time that the host spends in one call of each contender, in microseconds."""
    for call in contenders.values():
        call()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in _interleaved(list(contenders), rounds):
        call = contenders[name]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        samples[name].append((time.perf_counter() - start) / HOST_CALLS * 1e6)
    torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


def _interleaved(names: Sequence[str], rounds: int) -> Iterator[str]:
    """The card throttles on power, so each contender takes each place in the order equally often.
    Every fourth timed call takes about 0.9 µs longer, whatever it runs. Rounds in a regular order
    would give all of those to one contender, so they are shuffled."""
    for first in random.sample(range(rounds), rounds):
        for place in range(len(names)):
            yield names[(first + place) % len(names)]


def _warm_up(call: Callable[[], object]) -> float:
    """Returns a pause, in seconds, that is long enough for the host to queue one call."""
    call()
    _flush_l2()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    queueing = time.perf_counter() - start
    torch.cuda.synchronize()
    return min(SHORTEST_PAUSE + 1.5 * queueing, LONGEST_PAUSE)


def _time_call(call: Callable[[], object], pause: float) -> tuple[float, bool]:
    """One call's microseconds, and whether all of it was queued before the GPU reached it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(pause * CYCLES_PER_SECOND))
    _flush_l2()
    start.record()
    call()
    end.record()
    queued = not start.query()
    end.synchronize()
    return start.elapsed_time(end) * 1e3, queued


def _flush_l2() -> None:
    # A flush that wrote would leave dirty lines, for the timed call to write back.
    _flush_buffer(torch.cuda.current_device()).sum()


@functools.cache
def _flush_buffer(device: int) -> torch.Tensor:
    return torch.zeros(FLUSH_BYTES // 4, dtype=torch.float32, device=torch.device("cuda", device))
