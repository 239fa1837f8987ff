"""Tries layout inference before there is a schedule, to see which conversions a program needs."""

import functools
from collections.abc import Iterator

from torch_tilescale.lowering.errors import LayoutError
from torch_tilescale.lowering.ir import walk
from torch_tilescale.lowering.ir.names import GivenId
from torch_tilescale.lowering.ir.nodes import Gemm, Program
from torch_tilescale.lowering.machine import WARP, WARPGROUP
from torch_tilescale.lowering.passes.gemms import fit_gemms
from torch_tilescale.lowering.passes.layouts import Conflict, layouts_for
from torch_tilescale.lowering.passes.outline import outline_of
from torch_tilescale.lowering.passes.resources import register_counts
from torch_tilescale.lowering.schedule.budgets import (
    BASE_REGISTERS,
    entry_registers,
    peak_registers,
)
from torch_tilescale.lowering.schedule.drafts import Draft, warp_counts
from torch_tilescale.lowering.schedule.feeds import no_feeds
from torch_tilescale.lowering.schedule.outline import Outline
from torch_tilescale.lowering.schedule.resolve import check_warps, resolve

# More are the chooser's last resort, which a conversion is better than.
_MOST_THREADS = 3 * WARPGROUP


def first_conflict(program: Program) -> tuple[Program, Conflict | None]:
    """There is none if some count of threads that the chooser tries has none, and has the
    registers. The program comes back changed only if its gemms must give way to its threads."""
    return _Trials(program).first_conflict()


class _Trials:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._operations = [str(walk.unguard(stmt)[1].id) for stmt in program.body]
        self._has_gemm = any(isinstance(stmt, Gemm) for stmt in walk.walk(program.body))
        self._is_scheduled = bool(program.schedule) and not any(
            isinstance(stmt.id, GivenId) for stmt in program.body
        )

    @functools.cached_property
    def _outline(self) -> Outline:
        return outline_of(self._program)

    def first_conflict(self) -> tuple[Program, Conflict | None]:
        conflict, last = None, self._program
        for trial, threads in self._trials():
            if conflict and trial is not last:
                break
            try:
                counts = register_counts(trial, layouts_for(trial, self._operations, threads))
            except Conflict as found:
                conflict, last = conflict or found, trial
            except LayoutError:
                continue  # The chooser reports it, if no other count of threads will do.
            else:
                if not self._has_gemm or self._has_registers(counts, threads):
                    return trial, None
                last = trial
        return last, conflict

    def _trials(self) -> Iterator[tuple[Program, int]]:
        """Each count of threads that a schedule may have, with the program as they would run it."""
        program, threads = self._program, self._program.threads
        if program.schedule and self._is_scheduled:
            check_warps(program.schedule)
            threads = max(role.team_warps for role in program.schedule.roles) * WARP
        elif self._has_gemm:
            yield program, threads
            counts = {warps * WARP for tier in warp_counts(self._outline) for warps in tier}
            yield from ((program, n) for n in sorted(counts - {threads}) if n <= _MOST_THREADS)
        yield fit_gemms(program, dict.fromkeys(self._operations, range(threads))), threads

    def _has_registers(self, counts: dict[str, int], threads: int) -> bool:
        machine, warps = self._program.machine, threads // WARP
        room = min(entry_registers(warps, machine), machine.thread_registers) - BASE_REGISTERS
        if self._is_scheduled or sum(counts.values()) <= room:
            return True
        plainest = Draft(no_feeds(self._outline), warps, specialized=False)
        plan = resolve(self._outline, plainest.schedule(1, 1, machine))
        return sum(peak_registers(plan, plainest.consumer, counts).values()) <= room
