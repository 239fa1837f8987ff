"""Runs a group in a process of its own, so that a crash or a hang costs no other result."""

import importlib
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import Connection

from benchmarks.results import Group, Result


def run_group(name: str, module: str, match: str, timeout: float) -> Group:
    """The results of those of `module.CASES` whose name holds `match`."""
    spawn = multiprocessing.get_context("spawn")
    receiver, sender = spawn.Pipe(duplex=False)
    process = spawn.Process(target=_work, args=(module, match, sender))
    process.start()
    sender.close()
    deadline = time.monotonic() + timeout
    results: list[Result] = []
    running = "start-up"
    try:
        while process.is_alive() or receiver.poll():
            if time.monotonic() > deadline:
                return Group(name, results, f"{running}: stopped after {timeout:.0f} s")
            try:
                message = receiver.recv() if receiver.poll(0.2) else None
            except EOFError:
                process.join(max(deadline - time.monotonic(), 0))
                break
            if isinstance(message, Result):
                results.append(message)
            elif isinstance(message, str):
                running = message
                print(f"{name}: {running}", file=sys.stderr, flush=True)
    finally:
        _stop(process)
    failure = f"{running}: exit status {process.exitcode}" if process.exitcode else None
    return Group(name, results, failure)


def _stop(process: multiprocessing.process.BaseProcess) -> None:
    if process.is_alive() and process.pid is not None:
        # The processes that it started would keep the GPU busy under the next group.
        leads_group = os.getpgid(process.pid) == process.pid
        (os.killpg if leads_group else os.kill)(process.pid, signal.SIGKILL)
    process.join()


def _work(module: str, match: str, sender: Connection) -> None:
    os.setpgrp()
    for case, measure in importlib.import_module(module).CASES.items():
        if match in case:
            sender.send(case)
            for result in measure(case):
                sender.send(result)
