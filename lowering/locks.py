"""A lock that a forked process finds free, since the thread that held it is not there."""

import contextlib
import os
import threading
from collections.abc import Iterator


class ProcessLock:
    """Reentrant."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._by_process.setdefault(os.getpid(), threading.RLock()):
            yield
