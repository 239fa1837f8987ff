"""Measures what a call allocates on the current GPU."""

from collections.abc import Callable

import torch

MEGABYTE = 10**6


def peak_megabytes(call: Callable[[], object]) -> float:
    """The most that one call holds beyond what was there, with its results. Compile first."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / MEGABYTE
