"""Puts Ctrl-C off until the end of a step that cannot be repeated."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A second Ctrl-C acts at once."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield  # Python raises nothing here.
        return
    pending = False

    def note(*_: object) -> None:
        nonlocal pending
        pending = True
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if pending:
        signal.raise_signal(signal.SIGINT)
