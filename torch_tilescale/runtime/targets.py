"""Which machine a kernel is compiled for: the one that is named, or the one that a device is."""

import functools
import os
import re

import torch

from torch_tilescale.lowering.errors import CompileError
from torch_tilescale.lowering.machine import H100, MACHINES, Machine, machine_with
from torch_tilescale.runtime.errors import ArgumentError, DeviceError

VARIABLE = "TILESCALE_TARGET"
_AUTOMATIC = (None, "", "auto", "cuda")


def named_machine(target: object) -> Machine | None:
    """None if the target leaves it to the device."""
    if target in _AUTOMATIC:
        return None
    name = re.sub(r"^cuda +-arch[= ]", "", str(target))
    if name not in (*MACHINES, "sm_90"):
        raise CompileError(
            f"The target is {target!r}, and TileScale builds only for {', '.join(MACHINES)}."
        )
    return MACHINES.get(name, H100)


def forced_machine() -> Machine | None:
    text = os.environ.get(VARIABLE, "").strip()
    try:
        return named_machine(text)
    except CompileError:
        raise ArgumentError(
            f"{VARIABLE} is {text!r}; it must be auto or one of {', '.join(MACHINES)}."
        ) from None


def machine_of(device: torch.device) -> Machine:
    """The emulator stands for an H100, and so does a GPU that exists only in a trace."""
    if forced := forced_machine():
        return forced
    return _of_gpu(device.index) if device.type == "cuda" else H100


def likely_machine() -> Machine:
    """What to compile for before any tensor is seen."""
    present = (
        machine_with(torch.cuda.get_device_capability()) if torch.cuda.is_available() else None
    )
    return forced_machine() or present or H100


@functools.cache
def _of_gpu(index: int | None) -> Machine:
    if not torch.cuda.is_available():
        return H100
    major, minor = torch.cuda.get_device_capability(index)
    if (machine := machine_with((major, minor))) is None:
        raise DeviceError(f"cuda:{index} is an sm_{major}{minor} GPU; kernels need sm_80 or later.")
    return machine
