"""Runs a measurement in a process that has loaded and built nothing."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_CACHES = ("TILESCALE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def in_new_process(cache: str, work: Callable[..., _Value], *args: Any) -> _Value:
    """Every compiler keeps its cache inside the folder `cache`."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _use_cache, (cache,)) as process:
        return process.submit(work, *args).result()


def _use_cache(cache: str) -> None:
    os.environ.update({name: str(Path(cache, name.lower())) for name in _CACHES})
