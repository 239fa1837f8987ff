"""`compile` and `lower`: from a traced program and options to a kernel."""

import enum
import functools
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_tilescale.language.procedure import Procedure
from torch_tilescale.lowering.errors import CompileError, ScheduleError
from torch_tilescale.lowering.ir import walk
from torch_tilescale.lowering.ir.nodes import Copy, Gemm, Program, Stmt
from torch_tilescale.lowering.ir.show import show
from torch_tilescale.lowering.passes.fast_maths import use_fast_maths
from torch_tilescale.lowering.schedule.model import WSSchedule
from torch_tilescale.runtime.building import build_together
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.interface import Interface, default_device
from torch_tilescale.runtime.kernel import Kernel
from torch_tilescale.runtime.ranks import Ranks
from torch_tilescale.runtime.targets import named_machine
from torch_tilescale.runtime.tuning import DEFAULT_CANDIDATES
from torch_tilescale.runtime.variants import Variants

_EXECUTION_BACKENDS = (None, "auto", "nvrtc", "cython", "ctypes", "dlpack", "tvm_ffi", "torch")
_FAST_MATH_FLAGS = ("--use_fast_math", "-use_fast_math")
# These set nvcc's effort and diagnostics, or concern headers that kernels here do not include.
_IDLE_FLAG = re.compile(
    r"-O\d|-W.*|-w|-g|-lineinfo|-DNDEBUG|-DENABLE_BF16|-U__CUDA_NO_\w+|--expt-[\w-]+"
    r"|-std=c\+\+17|--ptxas-options=(,?(-v|--verbose|-O\d|--warn-[\w-]+|--register-usage-level=\d+))+"
)


class PassConfigKey(enum.StrEnum):
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TS_ENABLE_DEPENDENT_LAUNCH = "ts.enable_dependent_launch"
    # The rest ask for what this compiler always does, or waive checks that it keeps.
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"


@dataclass(frozen=True)
class Lowered:
    kernel_source: str


def compile(
    func: Program,
    out_idx: int | Sequence[int] | None = None,
    *,
    schedule: WSSchedule | None = None,
    autotune: bool | int = False,
    target: str | None = None,
    pass_configs: Mapping[str, object] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    verbose: bool | None = None,
    execution_backend: str | None = None,
    target_host: object = None,
    compile_once: bool | None = False,
    compile_group: object = None,
    compile_root: int = 0,
) -> Kernel:
    """Compile a `T.prim_func`.

    `out_idx` names the parameters that the kernel allocates and returns. `schedule` takes the
    place of a written or chosen one. With `autotune`, the first call in each size class times
    the best few schedules, or that many. `verbose` prints the schedules. There is no host code,
    so `execution_backend` and `target_host` change nothing. With `compile_once`, every rank of
    `compile_group` makes this call, and only `compile_root` builds or tunes.
    """
    ranks = Ranks.of(compile_once, compile_group, compile_root)
    with ranks.reporting():
        procedure = _scheduled(func, schedule)
        if not isinstance(autotune, int) or autotune < 0:
            raise ArgumentError(
                f"autotune is {autotune!r}; it must be a bool or a count of schedules."
            )
        if execution_backend not in _EXECUTION_BACKENDS:
            raise ArgumentError(f"TileScale has no execution_backend {execution_backend!r}.")
        enabled = _enabled(pass_configs or {}, compile_flags or ())
        specialize = PassConfigKey.TL_DISABLE_WARP_SPECIALIZED not in enabled
        for launch in procedure.launches:
            _check_written_schedule(launch, specialize, bool(autotune))
        programs = [_configured(launch, enabled) for launch in procedure.launches]
        machine, interface = named_machine(target), Interface(procedure, out_idx)
    candidates = DEFAULT_CANDIDATES if autotune is True else int(autotune)
    options = machine and machine.arch, specialize, candidates
    ranks.agree(
        f"program {procedure.name}",
        lambda: repr(
            [options, interface.results, *((show(each), each.schedule) for each in programs)]
        ),
    )

    @functools.cache
    def lowered() -> list[Variants]:
        return [Variants(each, machine, specialize, candidates, ranks) for each in programs]

    if ranks.group is not None:
        ranks.from_root(lambda: _build(lowered()))
    launches = lowered()
    if verbose:
        for each in launches:
            print(f"{each.current.spec.name}: {each.current.spec.schedule}", file=sys.stderr)
    return Kernel(interface, launches)


def lower(func: Program, target: str | None = "auto", **options: Any) -> Lowered:
    """The CUDA for a `T.prim_func`, with nothing built or run. It takes `compile`'s options."""
    return Lowered(compile(func, target=target, **options).get_kernel_source())


def _scheduled(func: Program, schedule: WSSchedule | None) -> Procedure:
    if not isinstance(func, Program):
        raise ArgumentError(f"compile was given {func!r}; it needs a function marked @T.prim_func.")
    procedure = func if isinstance(func, Procedure) else Procedure.of(func)
    if schedule is not None:
        if not isinstance(schedule, WSSchedule):
            raise ArgumentError(f"schedule is {schedule!r}; it must be a T.WSSchedule.")
        if procedure.later:
            raise ArgumentError(
                f"{func.name} has several launches; give each its T.annotate_ws_schedule."
            )
        procedure = replace(procedure, schedule=schedule, schedule_where=None)
    return procedure


def _build(launches: Sequence[Variants]) -> None:
    specs = [each.current.spec for each in launches]
    build_together(specs, len(specs), default_device(), f"Building {specs[0].name}")


def _configured(program: Program, enabled: set[PassConfigKey]) -> Program:
    if PassConfigKey.TL_DISABLE_WGMMA in enabled:
        program = replace(program, body=walk.transform(program.body, _without_wgmma))
    if PassConfigKey.TL_DISABLE_TMA_LOWER in enabled:
        program = replace(program, body=walk.transform(program.body, _without_tma))
    if PassConfigKey.TL_ENABLE_FAST_MATH in enabled:
        program = use_fast_maths(program)
    if PassConfigKey.TS_ENABLE_DEPENDENT_LAUNCH in enabled:
        program = replace(program, dependent_launch="on")
    return program


def _enabled(pass_configs: Mapping[str, object], flags: str | Sequence[str]) -> set[PassConfigKey]:
    known = [key.value for key in PassConfigKey]
    if not isinstance(pass_configs, Mapping):
        raise ArgumentError(f"pass_configs is {pass_configs!r}; it must be a dict.")
    if unknown := [key for key in pass_configs if key not in known]:
        raise ArgumentError(f"pass_configs has the key {unknown[0]!r}; the keys are {known}.")
    enabled = {PassConfigKey(key) for key, value in pass_configs.items() if value}
    for flag in (flags if isinstance(flags, str) else " ".join(flags)).split():
        if flag in _FAST_MATH_FLAGS:
            enabled.add(PassConfigKey.TL_ENABLE_FAST_MATH)
        elif not _IDLE_FLAG.fullmatch(flag):
            raise ArgumentError(f"compile_flags has {flag!r}, which TileScale cannot honour.")
    if PassConfigKey.TL_DISABLE_FAST_MATH in enabled:
        enabled.discard(PassConfigKey.TL_ENABLE_FAST_MATH)
    return enabled


def _check_written_schedule(program: Program, specialize: bool, autotune: bool) -> None:
    if program.schedule is None:
        return
    for conflicts, problem in (
        (
            not specialize and len(program.schedule.roles) > 1,
            "has roles, and specialization is off",
        ),
        (autotune, "autotune would replace"),
    ):
        if conflicts:
            where = program.schedule_where or program.where
            raise ScheduleError(f"This kernel has a written schedule, which {problem}.", where)


def _without_wgmma(stmt: Stmt) -> list[Stmt]:
    if isinstance(stmt, Gemm) and stmt.engine == "wgmma":
        return [replace(stmt, engine="mma")]
    return [stmt]


def _without_tma(stmt: Stmt) -> list[Stmt]:
    if not isinstance(stmt, Copy):
        return [stmt]
    if stmt.prefer == "tma":
        raise CompileError("This copy prefers 'tma', which pass_configs turns off.", stmt.where)
    return [replace(stmt, engine="cp_async")]
