"""A barrier and signals that the host queues on a stream."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from torch_tilescale import _torch_private
from torch_tilescale.lowering.machine import Machine
from torch_tilescale.runtime.binding import Layout
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.executable import Executable, dtype_name
from torch_tilescale.runtime.family import Family
from torch_tilescale.runtime.peers import stay_out_of_graphs
from torch_tilescale.runtime.targets import machine_of

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program

# A prime, which leaves 39 bits of a word to count meetings.
DIGESTS = 16_777_213
_FLAG_TYPES = (torch.int32, torch.uint32, torch.int64, torch.uint64)


@functools.cache
def _kernel(name: str, machine: Machine, *facts: str) -> Executable:
    def trace() -> "Program":
        from torch_tilescale.distributed import programs

        program: Program = getattr(programs, f"{name}_program")(*facts)
        return program

    family = Family([name, *facts], {"": trace}, machine=machine)
    return family.executable_of(family.best({}))


def meet(state: Sequence[torch.Tensor], purpose: int) -> None:
    _kernel("meet", machine_of(state[0].device))(*state, purpose % DIGESTS)


def _on_flag(name: str, flag: torch.Tensor, value: int, stream: torch.cuda.Stream | None) -> None:
    stay_out_of_graphs()
    if not isinstance(flag, torch.Tensor) or flag.numel() != 1 or flag.dtype not in _FLAG_TYPES:
        raise ArgumentError(f"{name}: the signal must be a tensor of one integer of 32 or 64 bits.")
    with contextlib.nullcontext() if stream is None else stream:
        _signal_kernels(flag.device, flag.dtype, machine_of(flag.device))[name](flag.view(1), value)


@functools.cache
def _signal_kernels(
    device: torch.device, dtype: torch.dtype, machine: Machine
) -> dict[str, Executable]:
    """Loading a kernel can wait for those that are running, so the one that ends a wait is loaded
    before any wait starts."""
    both = {name: _kernel(name, machine, dtype_name(dtype)) for name in ("set_signal", "wait_eq")}
    both["set_signal"].prepare(device, {"flag": Layout(dtype_name(dtype), (1,), (1,), 0)})
    return both


def set_signal(
    signal_tensor: torch.Tensor, signal: int, stream: torch.cuda.Stream | None = None
) -> None:
    """Stores `signal` once the stream's earlier work is done, and releases that work."""
    _on_flag("set_signal", signal_tensor, signal, stream)


def wait_eq(
    signal_tensor: torch.Tensor, signal: int, stream: torch.cuda.Stream | None = None
) -> None:
    """Holds the stream's later work until the tensor equals `signal`, within the time limit."""
    _on_flag("wait_eq", signal_tensor, signal, stream)


_torch_private.hide_from_dynamo(set_signal)
_torch_private.hide_from_dynamo(wait_eq)
