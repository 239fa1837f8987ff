"""Which of a block's threads pass a test of their index."""

from typing import Any, TypeAlias

import numpy as np

from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.nodes import If, Program, Stmt
from torch_tilescale.lowering.machine import WARP

# An array with a bool for each thread.
Threads: TypeAlias = Any


def all_threads(program: Program) -> Threads:
    return np.ones(program.threads, dtype=bool)


def taking(program: Program, stmt: Stmt) -> "Threads | None":
    """Those that take a branch, if the thread's index alone decides that."""
    if not isinstance(stmt, If) or scalar.variables(stmt.condition) != {program.thread}:
        return None
    taken = scalar.tabulate(stmt.condition, {program.thread: np.arange(program.threads)})
    return None if taken is None else taken.astype(bool)


def are_whole_warps(threads: Threads) -> bool:
    lanes = threads.reshape(-1, WARP)
    return bool((lanes == lanes[:, :1]).all())
