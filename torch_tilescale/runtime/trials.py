"""Builds, checks and times a program for each of several configs, and finds the fastest."""

import contextlib
import contextvars
import copy
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm import tqdm

from torch_tilescale.lowering.errors import CompileError
from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.runtime import cache, tuning
from torch_tilescale.runtime.building import build_together
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.inputs import Input, TensorSupplyType
from torch_tilescale.runtime.kernel import Kernel
from torch_tilescale.runtime.peers import refuse_tuning

Config = Mapping[str, Any]

# TileLang's ways to cut a search short or spread it out. Here every candidate is timed in full.
_IDLE_OPTIONS = frozenset(
    [
        "timeout",
        "cache_input_tensors",
        "early_stop",
        "early_stop_factor",
        "use_pipeline",
        "enable_grouped_compile",
        "group_compile_size",
        "benchmark_multi_gpu",
        "benchmark_devices",
    ]
)

_log = logging.getLogger(__name__)
_inputs: contextvars.ContextVar[Sequence[Any] | None] = contextvars.ContextVar(
    "inputs", default=None
)


@contextlib.contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Tuning inside this block runs each kernel on these arguments."""
    listed = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    token = _inputs.set(tensors[0] if listed else tensors)
    try:
        yield
    finally:
        _inputs.reset(token)


@dataclass(frozen=True)
class AutotuneResult:
    kernel: Kernel
    config: dict[str, Any]
    latency: float
    ref_latency: float | None


@dataclass(frozen=True)
class Trial:
    """How each candidate is checked and timed."""

    warmup: float = 25
    rep: float = 100
    backend: str = "event"
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[[list[Input]], Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[..., Any] | None = None
    skip_check: bool = False
    rtol: float = 0.01
    atol: float = 0.01
    max_mismatched_ratio: float = 0.01

    def updated(self, options: Mapping[str, Any]) -> "Trial":
        if unknown := set(options) - set(vars(self)) - _IDLE_OPTIONS:
            raise ArgumentError(f"The autotuner has no option {min(unknown)}.")
        return replace(self, **{k: v for k, v in options.items() if k not in _IDLE_OPTIONS})

    def run(
        self,
        build: Callable[[Config], Kernel],
        configs: Sequence[Config],
        called_with: Callable[[Config], Sequence[Any] | None] = lambda config: None,
    ) -> AutotuneResult:
        """`called_with` gives a kernel's arguments, if the call that is being tuned has them."""
        inputs: dict[object, Sequence[Any]] = {}

        def inputs_of(config: Config, kernel: Kernel) -> Sequence[Any]:
            for spec in kernel._specs:
                refuse_tuning(spec)
            if (params := kernel._interface.inputs) not in inputs:
                inputs[params] = self._inputs(kernel, _inputs.get() or called_with(config))
            return inputs[params]

        candidates = _buildable(build, configs)
        built = [first := next(candidates)]
        _, device = first[1]._interface.check(inputs_of(*first))
        if tuning.is_capturing(device):
            raise ArgumentError("Tuning cannot run while a CUDA graph is captured; call before it.")
        launch, on_gpu = first[1]._launches[0], device.type == "cuda"
        if launch.ranks.group is not None and launch.measures:
            raise ArgumentError(
                "With compile_once, tune either the configs or the schedules, not both."
            )
        if on_gpu or launch.ranks.group is not None:  # Every rank takes part in each compile.
            built += _with_cubins(candidates, len(configs), device) if on_gpu else candidates

        def each() -> Iterator[tuple[Config, Kernel]]:
            yield from built
            for candidate in candidates:
                built.append(candidate)
                yield candidate

        place, latency, ref_latency = launch.ranks.from_root(
            lambda: self._fastest(each(), inputs_of, on_gpu)
        )
        config, kernel = built[place]
        kernel = copy.copy(kernel)  # `jit` gives the original to calls that name this config.
        kernel.config, kernel.latency, kernel.ref_latency = dict(config), latency, ref_latency
        return AutotuneResult(kernel, kernel.config, latency, ref_latency)

    def _fastest(
        self,
        candidates: Iterator[tuple[Config, Kernel]],
        inputs_of: Callable[[Config, Kernel], Sequence[Any]],
        on_gpu: bool,
    ) -> tuple[int, float, float | None]:
        """The winner's place, its time and the reference's."""
        timed, mismatch = [], None
        for place, (config, kernel) in enumerate(candidates):
            inputs = inputs_of(config, kernel)
            try:
                self._check(kernel, inputs)
            except AssertionError as error:
                _log.warning("The config %s is dropped, as its result is wrong: %s", config, error)
                mismatch = error
                continue
            timed.append((self._time(kernel, kernel, inputs), place, kernel, inputs))
            if not on_gpu:
                _log.warning("With no GPU to time on, autotune takes the first sound config.")
                break
        if not timed:
            raise AssertionError(f"No config agrees with the reference. {mismatch}")
        latency, place, kernel, inputs = min(timed)
        return place, latency, self._time(kernel, self.ref_prog, inputs) if self.ref_prog else None

    def _inputs(self, kernel: Kernel, given: Sequence[Any] | None) -> Sequence[Any]:
        if given is None and self.supply_prog:
            given = self.supply_prog([Input.of(param) for param in kernel._interface.inputs])
        return kernel.get_profiler(self.supply_type)._get_inputs(given)

    def _check(self, kernel: Kernel, inputs: Sequence[Any]) -> None:
        if self.skip_check or self.ref_prog is None:
            return
        if self.manual_check_prog:
            kernel.get_profiler().manual_assert_close(self.ref_prog, inputs, self.manual_check_prog)
        else:
            tolerances = self.atol, self.rtol, self.max_mismatched_ratio
            kernel.get_profiler().assert_allclose(self.ref_prog, inputs, *tolerances)

    def _time(self, kernel: Kernel, timed: Callable[..., Any], inputs: Sequence[Any]) -> float:
        profiler = kernel.get_profiler()
        spared = profiler._spared(inputs)
        return float(
            profiler.do_bench(
                timed, self.warmup, self.rep, input_tensors=spared, backend=self.backend
            )
        )


def _buildable(
    build: Callable[[Config], Kernel], configs: Sequence[Config]
) -> Iterator[tuple[Config, Kernel]]:
    """Leaves out the configs that the compiler refuses, or an `assert` of the program's own."""
    errors = []
    for config in tqdm(configs, desc="Tuning", leave=False, disable=None):
        try:
            kernel = build(config)
        except (CompileError, AssertionError) as error:
            raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
            if isinstance(error, AssertionError) and raised_in.startswith(
                str(cache.PACKAGE_FOLDER)
            ):
                raise
            _log.info("The config %s is left out: %s", config, error)
            errors.append(error)
        else:
            yield config, kernel
    if len(errors) == len(configs):
        raise errors[0]


def _with_cubins(
    candidates: Iterator[tuple[Config, Kernel]], count: int, device: torch.device
) -> list[tuple[Config, Kernel]]:
    found = []

    def specs() -> Iterator[KernelSpec]:
        for config, kernel in candidates:
            found.append((config, kernel))
            yield from kernel._specs

    build_together(specs(), count, device, "Building")
    return found
