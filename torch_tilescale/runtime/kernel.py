"""A user's tile program, compiled."""

import functools
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_tilescale import _torch_private
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.lowering.ir.show import show
from torch_tilescale.lowering.ir.walk import walk
from torch_tilescale.lowering.launch import KernelSpec, TensorParam
from torch_tilescale.lowering.machine import H100
from torch_tilescale.lowering.passes.outline import outline_of
from torch_tilescale.lowering.schedule.choice import Choice
from torch_tilescale.lowering.schedule.model import WSSchedule
from torch_tilescale.lowering.schedule.ranking import Candidate, Options, Ranker
from torch_tilescale.lowering.sizes import evaluate, names_in
from torch_tilescale.runtime import tuning
from torch_tilescale.runtime.binding import bind
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.executable import Executable, layout_of, misaligned
from torch_tilescale.runtime.family import Family
from torch_tilescale.runtime.profile import save_trace

_ONLY = ""
_MAX_TUNED = 1024


@dataclass(frozen=True)
class _Variant:
    """The program, built on the promise that all but some of its tensors are aligned."""

    family: Family
    executable: Executable


class Kernel:
    """Call it with the program's arguments, less those that `out_idx` names, which it returns."""

    def __init__(
        self, program: Program, outputs: Sequence[int], specialize: bool, candidates: int
    ) -> None:
        self._program, self._outputs = program, tuple(outputs)
        self._specialize, self._candidates = specialize, candidates
        self._typical = {size.name: pipeline.TYPICAL_SIZE for size in program.sizes}
        self._variants: dict[frozenset[str], _Variant] = {}
        self._tuned: dict[object, Executable] = {}
        self._current = self._variant(frozenset()).executable
        self._params = self._current.spec.params

    @property
    def schedule(self) -> WSSchedule:
        """The schedule of the latest call, or before any, the one for aligned tensors."""
        return self._current.spec.schedule

    def get_kernel_source(self) -> str:
        """The CUDA that `schedule` gives."""
        return self._current.spec.source

    def get_cubin(self) -> bytes:
        """That CUDA as NVRTC builds it for the target. It needs no GPU."""
        return self._current.build().binary

    def __call__(self, *args: object) -> Any:
        values = self._with_outputs(args)
        self._executable(values)(*values)
        return self._results(values)

    def save_trace(self, path: str | os.PathLike[str], *args: object) -> Any:
        """Call a profiling build, and write the first blocks' work and waits for Perfetto."""
        values = self._with_outputs(args)
        schedule = self._executable(values).spec.schedule
        program = self._variant(self._unaligned(values)).family.analysed(_ONLY)
        save_trace(replace(program, schedule=schedule), values, path)
        return self._results(values)

    def _describe(self, *args: object) -> KernelSpec:
        """For `explain`: the kernel that these arguments get, without measured choice."""
        values = self._with_outputs(args)
        variant, sizes = self._variant(self._unaligned(values)), self._typical | self._sizes(values)
        named = {param.name: value for param, value in zip(self._params, values, strict=True)}
        layouts = {name: layout_of(v) for name, v in named.items() if isinstance(v, torch.Tensor)}
        scalars = {name: v for name, v in named.items() if isinstance(v, int)}
        bind(variant.executable.spec, layouts, scalars)  # Refuses what a call would.
        if self._program.schedule is None:
            return variant.family.describe(variant.family.best(self._typical), sizes)
        written = Candidate("as written", self._program.schedule, resident=1, core=0)
        ranker = Ranker(Options(outline_of(variant.family.analysed(_ONLY)), (written,), ()), H100)
        choice = Choice(
            written.summary, ranker.estimate(written, sizes), ranker.bars(written, sizes)
        )
        return replace(variant.executable.spec, choice=choice)

    def _variant(self, unaligned: frozenset[str]) -> _Variant:
        if unaligned not in self._variants:
            program = replace(self._program, unaligned=unaligned)
            text = hashlib.sha256(show(program).encode()).hexdigest()
            key = [program.name, text, *sorted(unaligned), f"specialize={self._specialize}"]
            origin = repr([program.where, *(stmt.where for stmt in walk(program.body))])
            family = Family(key, {_ONLY: lambda: program}, self._specialize, origin)
            schedule = program.schedule or family.best(self._typical).candidate.schedule
            self._variants[unaligned] = _Variant(family, family.executable(_ONLY, schedule))
        return self._variants[unaligned]

    def _unaligned(self, values: Sequence[object]) -> frozenset[str]:
        promised = {p.name for p in self._params if isinstance(p, TensorParam) and p.aligned}
        return misaligned(self._params, values) & promised

    def _executable(self, values: Sequence[object]) -> Executable:
        variant = self._variant(self._unaligned(values))
        self._current = self._measured(variant, values) if self._candidates else variant.executable
        return self._current

    def _measured(self, variant: _Variant, values: Sequence[object]) -> Executable:
        outline = variant.family.ranker(_ONLY).options.outline
        sizes = {n: v for n, v in self._sizes(values).items() if n in outline.size_names}
        device = self._device(values)
        key = (variant.family.key, device, *tuning.size_class(sizes).values())
        if key not in self._tuned:
            if len(self._tuned) >= _MAX_TUNED:
                self._tuned.clear()
            default = variant.family.best(self._typical)
            chosen = tuning.measured_choice(
                variant.family,
                default,
                self._typical | sizes,
                device,
                lambda: values,
                self._candidates,
            )
            if tuning.is_capturing(device):  # Nothing was timed, so a later call must try again.
                return chosen
            self._tuned[key] = chosen
        return self._tuned[key]

    def _sizes(self, values: Sequence[object]) -> dict[str, int]:
        """The run-time sizes that these tensors give. The launch checks that they agree."""
        sizes: dict[str, int] = {}
        for param, value in zip(self._params, values, strict=True):
            if isinstance(param, TensorParam) and isinstance(value, torch.Tensor):
                pairs = [*zip(param.shape, value.shape, strict=False)]
                pairs += zip(param.strides, value.stride(), strict=False)
                sizes = {name: n for name, n in pairs if isinstance(name, str)} | sizes
        return sizes

    def _device(self, values: Sequence[object]) -> torch.device:
        devices = (value.device for value in values if isinstance(value, torch.Tensor))
        return next(devices, None) or torch.get_default_device()

    def _with_outputs(self, args: Sequence[object]) -> list[object]:
        inputs = [p.name for index, p in enumerate(self._params) if index not in self._outputs]
        if len(args) != len(inputs):
            raise ArgumentError(
                f"{self._program.name} was given {len(args)} arguments; it takes {len(inputs)}: "
                f"{', '.join(inputs)}."
            )
        given = iter(args)
        values = [None if i in self._outputs else next(given) for i in range(len(self._params))]
        for index in self._outputs:
            values[index] = self._allocate(index, self._sizes(values), self._device(values))
        return values

    def _allocate(self, index: int, sizes: dict[str, int], device: torch.device) -> torch.Tensor:
        param = self._params[index]
        assert isinstance(param, TensorParam)
        if unknown := set().union(*map(names_in, param.shape + param.strides)) - set(sizes):
            raise ArgumentError(
                f"{self._program.name} cannot allocate {param.name}: no tensor that it was given "
                f"has the size {min(unknown)}."
            )
        size = functools.partial(evaluate, values=sizes)
        shape, strides = (tuple(map(size, part)) for part in (param.shape, param.strides))
        return torch.empty_strided(shape, strides, dtype=getattr(torch, param.dtype), device=device)

    def _results(self, values: Sequence[object]) -> Any:
        results = [values[index] for index in self._outputs]
        return results[0] if len(results) == 1 else results or None


_torch_private.hide_from_dynamo(Kernel.__call__)
