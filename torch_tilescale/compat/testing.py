"""What TileLang's tests import. All but `set_random_seed` need pytest."""

import functools
import importlib.util
import operator
import random
import sys
from typing import Any, NoReturn

import numpy as np
import torch

from torch_tilescale.runtime.errors import ArgumentError

_MODES = ("ge", "gt", "eq", "le", "lt")


def main() -> NoReturn:
    """Run the calling file's tests."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _skip_unless(condition: bool, reason: str) -> Any:
    import pytest

    return pytest.mark.skipif(not condition, reason=reason)


def requires_cuda(test: Any) -> Any:
    return _skip_unless(torch.cuda.is_available(), "needs a CUDA GPU")(test)


def requires_package(*names: str) -> Any:
    found = all(importlib.util.find_spec(name) for name in names)
    return _skip_unless(found, f"needs {', '.join(names)}")


def requires_cuda_compute_version(major: int, minor: int = 0, mode: str = "ge") -> Any:
    if mode not in _MODES:
        raise ArgumentError(f"mode is {mode!r}; it must be one of {_MODES}.")
    suits = torch.cuda.is_available() and getattr(operator, mode)(
        torch.cuda.get_device_capability(), (major, minor)
    )
    return _skip_unless(suits, f"needs a GPU whose compute capability is {mode} {major}.{minor}")


requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
