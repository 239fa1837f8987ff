"""TileLang's submodules, as tables of where their names live here.

They are importable under `torch_tilescale`, and after `stand_in()` under `tilelang` too.
"""

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from torch_tilescale.lowering.errors import CompileError

_OURS, _THEIRS = "torch_tilescale", "tilelang"
# Programs often import these and never use them, so only a call is refused.
_LACKING = "lacking"

# For each submodule: the modules that define its names, and those names.
NAMES: dict[str, dict[str, str]] = {
    "": {
        "compat.utilities": "DataType JITKernel cdiv next_power_of_2 set_log_level tvm",
        "runtime.cache": "disable_cache",
        "runtime.profiler": "Profiler",
    },
    "autotuner": {"runtime.autotuner": "AutoTuner autotune set_autotune_inputs"},
    "carver": {},
    "carver.arch": {_LACKING: "CDNA CUDA"},
    "carver.arch.driver": {"compat.utilities": "get_num_sms"},
    "carver.roller": {},
    "carver.roller.rasterization": {_LACKING: "NoRasterization"},
    "carver.template": {_LACKING: "MatmulTemplate"},
    "engine": {"runtime.compiling": "lower"},
    "engine.callback": {_LACKING: "register_cuda_postproc_callback"},
    "layout": {"language.layouts": "Fragment Layout make_linear_layout make_swizzled_layout"},
    "math": {"compat.utilities": "cdiv next_power_of_2"},
    "profiler": {
        "runtime.inputs": "TensorSupplyType",
        "runtime.profiler": "Profiler",
        "runtime.timing": "do_bench",
    },
    "testing": {
        "compat.testing": "main requires_cuda requires_package set_random_seed "
        "requires_cuda_compute_version requires_cuda_compute_version_eq "
        "requires_cuda_compute_version_ge requires_cuda_compute_version_gt "
        "requires_cuda_compute_version_le requires_cuda_compute_version_lt",
        "runtime.comparing": "torch_assert_close",
    },
    "tileop": {},
    "tileop.base": {"language": "GemmWarpPolicy"},
    "transform": {"runtime.compiling": "PassConfigKey"},
    "utils": {"runtime.comparing": "torch_assert_close", "runtime.inputs": "TensorSupplyType"},
    "utils.tensor": {
        "runtime.comparing": "torch_assert_close",
        "runtime.inputs": "TensorSupplyType get_tensor_supply",
    },
}
_REAL = ("", "language", "language.fp8")


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def look_up(submodule: str, table: Mapping[str, str], name: str) -> object:
    """A submodule's attribute: a name from its table, or a submodule of its own."""
    inner = _joined(submodule, name)
    for home in (home for home, names in table.items() if name in names.split()):
        if home == _LACKING:
            return functools.partial(_refuse, inner)
        return getattr(importlib.import_module(_joined(_OURS, home)), name)
    if name and (inner in NAMES or inner in _REAL):
        return importlib.import_module(_joined(_OURS, inner))
    raise AttributeError(f"module {_joined(_OURS, submodule)!r} has no attribute {name!r}")


def _refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise CompileError(f"TileScale has nothing that stands for {_THEIRS}.{name}.")


class _Finder:
    """Finds and loads the modules below one top-level name."""

    def __init__(self, top: str) -> None:
        self._top = top

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top, _, submodule = name.partition(".")
        if top != self._top:
            return None
        if submodule in NAMES or submodule in _REAL:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if top == _THEIRS:
            raise ModuleNotFoundError(f"TileScale has nothing that stands for {name}.", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        top, _, submodule = module.__name__.partition(".")
        if top == _THEIRS:  # An import gives whatever is in this table once the module has run.
            sys.modules[module.__name__] = importlib.import_module(_joined(_OURS, submodule))
            return
        table = NAMES[submodule]
        vars(module).update(
            __all__=" ".join(table.values()).split(),
            __getattr__=functools.partial(look_up, submodule, table),
        )


def add_submodules() -> None:
    sys.meta_path.append(_Finder(_OURS))


def stand_in() -> None:
    """Make `import tilelang` give TileScale in this process, even where TileLang is installed."""
    sys.meta_path.insert(0, _Finder(_THEIRS))
