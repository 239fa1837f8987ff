"""A user's tile program, compiled."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_tilescale import _torch_private
from torch_tilescale.lowering import sizes
from torch_tilescale.lowering.launch import ALIGNMENT, KernelSpec
from torch_tilescale.lowering.schedule.model import WSSchedule
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.executable import MAX_PLANS, Executable
from torch_tilescale.runtime.inputs import TensorSupplyType
from torch_tilescale.runtime.interface import Completer, Interface
from torch_tilescale.runtime.nvrtc import compile_ptx
from torch_tilescale.runtime.peers import Heap
from torch_tilescale.runtime.profiler import Profiler
from torch_tilescale.runtime.variants import Variants

NOT_AN_OP = "A tile kernel joins a graph only as an op: see torch_tilescale.custom_op."

_Path = str | os.PathLike[str]


class _Plan(NamedTuple):
    """What every call with the same layouts shares."""

    complete: Completer
    executables: Iterable[Executable]


class Kernel:
    """Call it with the program's arguments, less those that `out_idx` names, which it returns.

    The autotuner's winner also has a `config`, and its `latency` and `ref_latency` in milliseconds.
    """

    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None
    _heap: Heap | None = None

    def __init__(self, interface: Interface, launches: Sequence[Variants]) -> None:
        self._interface, self._launches = interface, tuple(launches)
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def __deepcopy__(self, memo: object) -> "Kernel":
        """Like a function, so that a model that holds one can be copied."""
        return self

    def __call__(self, *args: object) -> Any:
        _torch_private.stop_dynamo(NOT_AN_OP)
        key = self._key(args)
        if plan := self._plans.get(key):
            values = plan.complete(args)
        else:
            plan, values = self._plan(args)
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            if not self._launches[0].measures:  # A choice made during a capture must not last.
                self._plans[key] = plan
        for launch, executable in zip(self._launches, plan.executables, strict=True):
            launch.current = executable
            executable(*values)
        return self._interface.returned(values)

    def _key(self, args: Sequence[Any]) -> tuple[object, ...]:
        self._interface.check_count(args)
        facts: list[object] = [repr(args[place]) for place in self._interface.sizing]
        for value in args:
            if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                facts += (value.shape, value.stride(), value.dtype, value.device)
                facts.append(value.data_ptr() % ALIGNMENT)
            else:
                facts.append(type(value))
        return tuple(facts)

    def _plan(self, args: Sequence[object]) -> tuple[_Plan, list[Any]]:
        known, device = self._interface.check(args)
        complete = self._interface.completer(known, device)
        values = complete(args)
        for launch in self._launches[1:]:  # Before the first has changed anything.
            launch.check(values, known)

        def choose(launch: Variants) -> Executable:
            executable = launch.choose(values, known, device)
            executable.heap = self._heap
            return executable

        # Timing a launch runs it, so it must wait for what the earlier launches leave.
        chosen = map(choose, self._launches)
        is_timed_later = self._launches[0].measures and len(self._launches) > 1
        return _Plan(complete, chosen if is_timed_later else list(chosen)), values

    def initialize(self, allocator: Any) -> None:
        """Calls that have no symmetric tensor get their ranks from this allocator's group."""
        if not isinstance(heap := getattr(allocator, "_heap", None), Heap):
            raise ArgumentError(f"allocator is {allocator!r}; it must come from get_allocator.")
        self._heap = heap
        self._plans.clear()

    @property
    def _current(self) -> Executable:
        if len(self._launches) > 1:
            raise ArgumentError(
                f"{self._interface.name} has {len(self._launches)} launches; this needs just one."
            )
        return self._launches[0].current

    @property
    def _specs(self) -> list[KernelSpec]:
        return [launch.current.spec for launch in self._launches]

    @property
    def schedule(self) -> WSSchedule:
        """The schedule of the latest call, or before any, the one for aligned tensors."""
        return self._current.spec.schedule

    def get_kernel_source(self) -> str:
        """The CUDA that `schedule` gives, for each launch."""
        return "\n".join(spec.source for spec in self._specs)

    def get_host_source(self) -> str:
        """The launches in CUDA's notation, to read. No host code is generated."""
        return "".join(map(_show_launch, self._specs))

    def get_cubin(self) -> bytes:
        """That CUDA as NVRTC builds it for the target. It needs no GPU."""
        return self._current.build().binary

    def export_sources(
        self, kernel_path: _Path | None = None, host_path: _Path | None = None
    ) -> None:
        if kernel_path is None and host_path is None:
            raise ArgumentError("export_sources needs a kernel_path, a host_path or both.")
        if kernel_path is not None:
            _export(kernel_path, self.get_kernel_source())
        if host_path is not None:
            _export(host_path, self.get_host_source())

    def export_ptx(self, path: _Path) -> None:
        """Write each launch's PTX, one module after another. It needs no GPU."""
        _export(path, "".join(compile_ptx(spec.source, spec.arch) for spec in self._specs))

    def get_profiler(
        self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto
    ) -> Profiler:
        return Profiler(self, self._interface.inputs, tensor_supply_type)

    def save_trace(self, path: _Path, *args: object) -> Any:
        """Call a profiling build, and write the first blocks' work and waits for Perfetto."""
        _ = self._current  # Refuses several launches.
        _, values = self._plan(args)
        self._launches[0].save_trace(path, values)
        return self._interface.returned(values)

    def _describe(self, *args: object) -> list[KernelSpec]:
        """For `explain`."""
        known, device = self._interface.check(args)
        values = self._interface.completer(known, device)(args)
        return [launch.describe(values, known) for launch in self._launches]


_torch_private.hide_from_dynamo(Kernel.__call__)


def _show_launch(spec: KernelSpec) -> str:
    notes = [f"// In clusters of {spec.cluster} blocks.\n"] * (spec.cluster > 1)
    notes += [
        "// Persistent: fewer blocks may share these tiles.\n"
    ] * spec.schedule.grid.persistent
    shape = f"{sizes.show(spec.blocks)}, {spec.threads}, {spec.shared_bytes}"
    return f"{''.join(notes)}{spec.name}<<<{shape}>>>({', '.join(p.name for p in spec.params)});\n"


def _export(path: _Path, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
