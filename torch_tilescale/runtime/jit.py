"""`compile` and `jit`: from a traced program to a kernel that can be called."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch_tilescale.lowering.errors import CompileError, ScheduleError
from torch_tilescale.lowering.ir import walk
from torch_tilescale.lowering.ir.nodes import Buffer, Copy, Program, Stmt
from torch_tilescale.lowering.machine import BLACKWELL, H100
from torch_tilescale.lowering.passes.fast_maths import use_fast_maths
from torch_tilescale.lowering.schedule.model import WSSchedule
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.kernel import Kernel
from torch_tilescale.runtime.tuning import DEFAULT_CANDIDATES

_ARCHES: dict[str | None, str] = {
    **dict.fromkeys((None, "auto", "cuda", "sm_90", H100.arch), H100.arch),
    **dict.fromkeys(("sm_100", BLACKWELL), BLACKWELL),
}


class PassConfigKey(enum.StrEnum):
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TS_ENABLE_DEPENDENT_LAUNCH = "ts.enable_dependent_launch"


def compile(
    func: Program,
    out_idx: int | Sequence[int] | None = None,
    *,
    schedule: WSSchedule | None = None,
    autotune: bool | int = False,
    target: str | None = None,
    pass_configs: Mapping[str, bool] | None = None,
) -> Kernel:
    """Compile a `T.prim_func`.

    `out_idx` names the parameters that the kernel allocates and returns. `schedule` takes the
    place of a written or chosen one. With `autotune`, the first call in each size class times
    the best few schedules, or that many.
    """
    if not isinstance(func, Program):
        raise ArgumentError(f"compile was given {func!r}; it needs a function marked @T.prim_func.")
    if schedule is not None:
        if not isinstance(schedule, WSSchedule):
            raise ArgumentError(f"schedule is {schedule!r}; it must be a T.WSSchedule.")
        func = replace(func, schedule=schedule, schedule_where=None)
    if not isinstance(autotune, int) or autotune < 0:
        raise ArgumentError(f"autotune is {autotune!r}; it must be a bool or a count of schedules.")
    enabled = _enabled(pass_configs or {})
    specialize = PassConfigKey.TL_DISABLE_WARP_SPECIALIZED not in enabled
    _check_written_schedule(func, target, specialize, bool(autotune))
    if target not in [*_ARCHES]:
        raise CompileError(
            f"The target is {target!r}, and TileScale builds only for {H100.arch} and {BLACKWELL}."
        )
    func = replace(func, arch=_ARCHES[target])
    if PassConfigKey.TL_DISABLE_TMA_LOWER in enabled:
        func = replace(func, body=walk.transform(func.body, _without_tma))
    if PassConfigKey.TL_ENABLE_FAST_MATH in enabled:
        func = use_fast_maths(func)
    if PassConfigKey.TS_ENABLE_DEPENDENT_LAUNCH in enabled:
        func = replace(func, dependent_launch="on")
    candidates = DEFAULT_CANDIDATES if autotune is True else int(autotune)
    return Kernel(func, _outputs(func, out_idx), specialize, candidates)


def jit(function: Callable[..., Program] | None = None, /, **options: Any) -> Any:
    """Marks a function that returns a `T.prim_func`. Calling it returns the compiled kernel,
    which is kept for those arguments. It takes `compile`'s options."""
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        raise ArgumentError(
            f"jit was given {function!r}; it marks a function that makes a program."
        )

    @functools.lru_cache(maxsize=None, typed=True)
    @functools.wraps(function)
    def make_kernel(*args: Any, **kwargs: Any) -> Kernel:
        return compile(function(*args, **kwargs), **options)

    return make_kernel


def _enabled(pass_configs: Mapping[str, bool]) -> set[PassConfigKey]:
    known = [key.value for key in PassConfigKey]
    if unknown := [key for key in pass_configs if key not in known]:
        raise ArgumentError(f"pass_configs has the key {unknown[0]!r}; the keys are {known}.")
    return {PassConfigKey(key) for key, value in pass_configs.items() if value}


def _check_written_schedule(
    program: Program, target: str | None, specialize: bool, autotune: bool
) -> None:
    if program.schedule is None:
        return
    for conflicts, problem in (
        (target not in [*_ARCHES], f"the target {target!r} cannot honour: it needs sm_90a"),
        (
            not specialize and len(program.schedule.roles) > 1,
            "has roles, and specialization is off",
        ),
        (autotune, "autotune would replace"),
    ):
        if conflicts:
            where = program.schedule_where or program.where
            raise ScheduleError(f"This kernel has a written schedule, which {problem}.", where)


def _without_tma(stmt: Stmt) -> list[Stmt]:
    if not isinstance(stmt, Copy):
        return [stmt]
    if stmt.prefer == "tma":
        raise CompileError("This copy prefers 'tma', which pass_configs turns off.", stmt.where)
    return [replace(stmt, engine="cp_async")]


def _outputs(program: Program, out_idx: int | Sequence[int] | None) -> list[int]:
    given = [] if out_idx is None else [out_idx] if isinstance(out_idx, int) else list(out_idx)
    count = len(program.params)
    for index in given:
        in_range = isinstance(index, int) and -count <= index < count
        if not in_range or not isinstance(program.params[index], Buffer):
            raise ArgumentError(
                f"out_idx has {index!r}; it must name tensors among {count} parameters."
            )
    return list(dict.fromkeys(index % count for index in given))
