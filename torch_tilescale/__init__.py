"""TileScale: a tile compiler and torch.compile backend for Hopper GPUs.

Importing this registers `torch.ops.tilescale` and the backend's name. The compiler is imported
when a kernel is first missing from the cache.
"""

import importlib
from typing import TYPE_CHECKING

from torch_tilescale.backend.entry import register as _register_backend
from torch_tilescale.lowering.errors import (
    CompileError,
    DeadlockError,
    LayoutError,
    ProgramError,
    ResourceError,
    ScheduleError,
    TileScaleError,
)
from torch_tilescale.ops import attention as _attention  # noqa: F401
from torch_tilescale.ops import gemm as _gemm  # noqa: F401
from torch_tilescale.ops import grouped_gemm as _grouped_gemm  # noqa: F401
from torch_tilescale.ops import linear_loss as _linear_loss  # noqa: F401
from torch_tilescale.ops import reduction as _reduction  # noqa: F401
from torch_tilescale.ops import scaled_gemm as _scaled_gemm  # noqa: F401
from torch_tilescale.ops import tf32_gemm as _tf32_gemm  # noqa: F401
from torch_tilescale.runtime.errors import ArgumentError, BuildError, DeviceError

__all__ = [
    "ArgumentError",
    "BuildError",
    "CompileError",
    "DeadlockError",
    "DeviceError",
    "EmulatorDeadlock",
    "EmulatorError",
    "LayoutError",
    "PassConfigKey",
    "ProgramError",
    "ResourceError",
    "ScheduleError",
    "TileScaleError",
    "compile",
    "explain",
    "jit",
]

_LAZY = {
    "PassConfigKey": "torch_tilescale.runtime.jit",
    "EmulatorDeadlock": "torch_tilescale.runtime.emulator",
    "EmulatorError": "torch_tilescale.runtime.emulator",
    "compile": "torch_tilescale.runtime.jit",
    "explain": "torch_tilescale.backend.explain",
    "jit": "torch_tilescale.runtime.jit",
}

if TYPE_CHECKING:
    from torch_tilescale.backend.explain import explain
    from torch_tilescale.runtime.emulator import EmulatorDeadlock, EmulatorError
    from torch_tilescale.runtime.jit import PassConfigKey, compile, jit
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


_register_backend()
