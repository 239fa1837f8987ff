"""`autotune`: builds a program for each set of tile sizes that its author lists, and times them."""

import contextlib
import contextvars
import copy
import functools
import inspect
import itertools
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm import tqdm

from torch_tilescale import _torch_private
from torch_tilescale.lowering.errors import CompileError
from torch_tilescale.lowering.launch import TensorParam
from torch_tilescale.runtime import tuning
from torch_tilescale.runtime.compiling import compile
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.inputs import Input, TensorSupplyType
from torch_tilescale.runtime.interface import default_device
from torch_tilescale.runtime.jit import Bound, Jitted, frozen
from torch_tilescale.runtime.kernel import Kernel
from torch_tilescale.runtime.profiler import copied

Config = Mapping[str, Any]

_PASS_CONFIGS = "pass_configs"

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
class _Trial:
    """How each candidate is checked and timed. A launch cannot be interrupted, and every candidate
    is timed in full on inputs that are kept, so the fields from `timeout` on change nothing."""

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
    timeout: float = 100
    cache_input_tensors: bool = True
    early_stop: bool = False
    early_stop_factor: float = 2.0
    enable_grouped_compile: bool = False

    def updated(self, **options: Any) -> "_Trial":
        if unknown := set(options) - set(vars(self)):
            raise ArgumentError(f"The autotuner has no option {min(unknown)}.")
        return replace(self, **options)


@dataclass(frozen=True)
class AutotuneResult:
    kernel: Kernel
    config: dict[str, Any]
    latency: float
    ref_latency: float | None


class AutoTuner:
    """Tunes a function that takes a config's keywords and returns a `T.prim_func`."""

    def __init__(self, kernel: Callable[..., Any], configs: Sequence[Config]) -> None:
        self._make, self._configs = kernel, _checked(configs)
        self._options: dict[str, Any] = {}
        self._trial = _Trial()

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Sequence[Config]) -> "AutoTuner":
        return cls(kernel, configs)

    def set_compile_args(self, **options: Any) -> "AutoTuner":
        self._options = options
        return self

    def set_profile_args(self, **options: Any) -> "AutoTuner":
        self._trial = self._trial.updated(**options)
        return self

    def run(self, **options: Any) -> AutotuneResult:
        def build(config: Config) -> Kernel:
            keywords, options = _split(config, self._options)
            made = self._make(**keywords)
            return made if isinstance(made, Kernel) else compile(made, **options)

        return _tune(build, self._configs, self._trial.updated(**options), lambda _: None)


def autotune(*, configs: Sequence[Config] | Callable[..., Any], **options: Any) -> Any:
    """Stands above `jit`. `configs` lists sets of keyword arguments, or computes that list from a
    call's arguments. A call that passes none of those keywords gets the fastest set."""
    trial = _Trial().updated(**options)
    return lambda jitted: Tuned(jitted, configs if callable(configs) else _checked(configs), trial)


class Tuned:
    def __init__(
        self, jitted: Jitted, configs: Sequence[Config] | Callable[..., Any], trial: _Trial
    ) -> None:
        if not isinstance(jitted, Jitted):
            raise ArgumentError(f"autotune was given {jitted!r}; it must stand above `jit`.")
        functools.update_wrapper(self, jitted, updated=())
        self._jitted, self._configs, self._trial = jitted, configs, trial
        self._signature = inspect.signature(jitted._function)
        self._results: dict[Hashable, AutotuneResult | None] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else Bound(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kernel, values = self._launch(*args, **kwargs)
        return kernel(*values.values()) if self._jitted._eager else kernel

    def compile(self, /, *args: Any, **kwargs: Any) -> Kernel:
        result = self._result(args, kwargs)
        return result.kernel if result else self._jitted.compile(*args, **kwargs)

    def get_tir(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._result(args, kwargs)
        return self._jitted.get_tir(
            *args, **kwargs, **_split(result.config if result else {}, {})[0]
        )

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def _launch(self, /, *args: Any, **kwargs: Any) -> tuple[Kernel, dict[str, Any]]:
        if (result := self._result(args, kwargs)) is None:
            return self._jitted._launch(*args, **kwargs)
        return result.kernel, self._taken(args, kwargs, result.config)

    def _taken(self, args: Sequence[Any], kwargs: Config, config: Config) -> dict[str, Any]:
        if not self._jitted._eager:
            return {}
        return self._jitted._outline(*args, **kwargs, **_split(config, {})[0])[1]

    def _first_config(self) -> dict[str, Any]:
        if callable(self._configs):
            raise ArgumentError("An op's configs must be a list: its schema leaves their keys out.")
        return _split(self._configs[0], {})[0]

    def _result(self, args: Sequence[Any], kwargs: Config) -> AutotuneResult | None:
        """None if the call sets a tunable itself."""
        given = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        run_time = self._jitted._eager.run_time if self._jitted._eager else ()
        key = frozen({n: _size_class(v) if n in run_time else v for n, v in given.items()})
        if key in self._results:
            return self._results[key]
        configs = self._configs
        configs = _checked(configs(*args, **kwargs)) if callable(configs) else configs
        tunable = {name for config in configs for name in config}
        result = None if tunable & given.keys() else self._tune(args, kwargs, configs)
        if key is not None:
            self._results[key] = result
        return result

    def _tune(
        self, args: Sequence[Any], kwargs: Config, configs: Sequence[Config]
    ) -> AutotuneResult:
        jitted = self._jitted

        def build(config: Config) -> Kernel:
            keywords, options = _split(config, jitted._options)
            maker = Jitted(jitted._function, options) if _PASS_CONFIGS in config else jitted
            return maker.compile(*args, **kwargs, **keywords)

        def inputs(config: Config) -> Sequence[Any] | None:
            called = any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
            return (
                [*self._taken(args, kwargs, config).values()] if jitted._eager and called else None
            )

        return _tune(build, configs, self._trial, inputs)


_torch_private.hide_from_dynamo(Tuned.__call__)


def _size_class(value: object) -> object:
    """Tensors of one layout share a choice, as do all values of a run-time number."""
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.stride(), value.dtype, value.device
    return type(value) if isinstance(value, int | float) else value


def _checked(configs: Any) -> list[Config]:
    listed = list(configs) if isinstance(configs, Sequence | Iterator) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentError(f"configs is {configs!r}; it must be a list of one or more dicts.")
    return listed


def _split(config: Config, options: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """The program's keywords, and `compile`'s options with the config's own `pass_configs`."""
    keywords = dict(config)
    merged = {**(options.get(_PASS_CONFIGS) or {}), **(keywords.pop(_PASS_CONFIGS, None) or {})}
    return keywords, {**options, _PASS_CONFIGS: merged}


def _built(
    build: Callable[[Config], Kernel], configs: Sequence[Config], on_gpu: bool
) -> Iterator[tuple[Config, Kernel]]:
    """The configs that compile. For a GPU, each cubin builds while the next kernel is printed."""
    errors, builds = [], list[tuple[Config, Kernel, list[Future[Any]]]]()
    with ThreadPoolExecutor() as pool:
        for config in tqdm(configs, desc="Tuning", leave=False, disable=None):
            try:
                kernel = build(config)
            except CompileError as error:
                _log.info("The config %s is left out: %s", config, error.problem)
                errors.append(error)
                continue
            if on_gpu:
                cubins = [pool.submit(launch.current.build) for launch in kernel._launches]
                builds.append((config, kernel, cubins))
            else:
                yield config, kernel
    if len(errors) == len(configs):
        raise errors[0]
    for config, kernel, cubins in builds:
        for cubin in cubins:
            cubin.result()
        yield config, kernel


def _tune(
    build: Callable[[Config], Kernel],
    configs: Sequence[Config],
    trial: _Trial,
    called_with: Callable[[Config], Sequence[Any] | None],
) -> AutotuneResult:
    device = default_device()
    if tuning.is_capturing(device):
        raise ArgumentError(
            "Tuning cannot run while a CUDA graph is captured. Call it once before."
        )
    built = _built(build, configs, device.type == "cuda")
    first = next(built)
    launch, candidates = first[1]._launches[0], itertools.chain([first], built)
    if launch.ranks.group is None:
        return _fastest(candidates, trial, called_with)
    if launch.measures:
        raise ArgumentError(
            "With compile_once, tune either the configs or the schedules, not both."
        )
    listed = list(candidates)  # Every rank takes part in each compile.

    def winner() -> tuple[int, float, float | None]:
        result = _fastest(listed, trial, called_with)
        place = [dict(config) for config, _ in listed].index(result.config)
        return place, result.latency, result.ref_latency

    place, latency, ref_latency = launch.ranks.from_root(winner)
    return _result(*listed[place], latency, ref_latency)


def _result(
    config: Config, kernel: Kernel, latency: float, ref_latency: float | None
) -> AutotuneResult:
    kernel = copy.copy(kernel)  # `jit` gives the original to calls that name their own config.
    kernel.config, kernel.latency, kernel.ref_latency = dict(config), latency, ref_latency
    return AutotuneResult(kernel, kernel.config, latency, ref_latency)


def _fastest(
    built: Iterable[tuple[Config, Kernel]],
    trial: _Trial,
    called_with: Callable[[Config], Sequence[Any] | None],
) -> AutotuneResult:
    best: tuple[float, Config, Kernel, Sequence[Any]] | None = None
    made: dict[object, Sequence[Any]] = {}
    mismatch: AssertionError | None = None
    for config, kernel in built:
        profiler, params = kernel.get_profiler(trial.supply_type), kernel._interface.inputs
        if params not in made:
            given = _inputs.get() or called_with(config)
            if given is None and trial.supply_prog:
                given = trial.supply_prog([Input.of(param) for param in params])
            kernel._interface.check_count(given := profiler._get_inputs(given))
            made[params] = [
                copied(value) if isinstance(param, TensorParam) and param.written else value
                for param, value in zip(params, given, strict=True)
            ]
        inputs = made[params]
        try:
            _check(profiler, inputs, trial)
        except AssertionError as error:
            _log.warning("The config %s gives a wrong result, so it is left out: %s", config, error)
            mismatch = error
            continue
        latency = profiler.do_bench(None, trial.warmup, trial.rep, 0, 0, inputs, trial.backend)
        if latency < (best[0] if best else math.inf):
            best = latency, config, kernel, inputs
        if default_device().type != "cuda":
            _log.warning("There is no GPU to time on, so autotune takes the first sound config.")
            break
    if best is None:
        raise AssertionError(f"No config agrees with the reference. {mismatch}")
    latency, config, kernel, inputs = best
    ref_latency = None
    if trial.ref_prog:
        ref_latency = kernel.get_profiler().do_bench(
            trial.ref_prog, trial.warmup, trial.rep, 0, 0, inputs, trial.backend
        )
    return _result(config, kernel, latency, ref_latency)


def _check(profiler: Any, inputs: Sequence[Any], trial: _Trial) -> None:
    if trial.skip_check or trial.ref_prog is None:
        return
    if trial.manual_check_prog:
        profiler.manual_assert_close(trial.ref_prog, inputs, trial.manual_check_prog)
    else:
        tolerances = trial.atol, trial.rtol, trial.max_mismatched_ratio
        profiler.assert_allclose(trial.ref_prog, inputs, *tolerances)
