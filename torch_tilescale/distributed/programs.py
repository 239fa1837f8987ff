"""The tile programs behind the host's barrier and signals."""

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.lowering.peer_arguments import COUNTER_COUNT, MAX_RANKS


def meet_program() -> Program:
    @T.prim_func
    def meet(
        barrier: T.Tensor(MAX_RANKS, T.int32), counters: T.Tensor(COUNTER_COUNT, T.int32)
    ) -> None:
        with T.Kernel(1):
            T.clear(counters)
            T.barrier_blocks(barrier)

    return meet


def set_signal_program(dtype: str) -> Program:
    @T.prim_func
    def set_signal(flag: T.Tensor(1, dtype), value: T.dtype(dtype)) -> None:
        with T.Kernel(1, threads=32):
            T.st(flag[0], value, scope="sys", sem="release")

    return set_signal


def wait_eq_program(dtype: str) -> Program:
    @T.prim_func
    def wait_eq(flag: T.Tensor(1, dtype), value: T.dtype(dtype)) -> None:
        with T.Kernel(1, threads=32):
            T.wait_eq(flag[0], value)

    return wait_eq
