"""Small helpers that TileLang programs call on the host."""

import logging
from typing import Any

import torch

from torch_tilescale.lowering.machine import H100
from torch_tilescale.lowering.sizes import ceildiv


def cdiv(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return ceildiv(a, b)
    return (a + b - 1) // b  # A kernel's value keeps the form that the compiler knows best.


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def get_num_sms(device_id: int | None = None) -> int:
    """The GPU's multiprocessors, or with no GPU, an H100's."""
    if not torch.cuda.is_available():
        return H100.multiprocessors
    return int(torch.cuda.get_device_properties(device_id).multi_processor_count)


def get_target_compute_version() -> str:
    """The GPU's compute capability, or with no GPU, an H100's."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return f"{major}.{minor}"


def set_log_level(level: int | str) -> None:
    logging.getLogger("torch_tilescale").setLevel(
        level.upper() if isinstance(level, str) else level
    )
