"""Errors that point at the line of the tile program that caused them."""

import linecache
from dataclasses import dataclass

from torch_tilescale.lowering.records import record


@record
@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        heading = f'  File "{self.file}", line {self.line}, in {self.function}'
        return f"{heading}\n    {text}" if text else heading


class TileScaleError(Exception):
    """The base of every error that TileScale raises on purpose."""


class CompileError(TileScaleError):
    """A program that cannot be compiled: what is wrong, where, and the way out."""

    def __init__(self, problem: str, *where: Location | None, details: str = "") -> None:
        self.problem = problem
        self.locations = tuple(dict.fromkeys(place for place in where if place))
        self.details = details
        parts = [problem, "\n".join(map(str, self.locations)), details]
        super().__init__("\n\n".join(part for part in parts if part))


class ProgramError(CompileError):
    """A mistake in the tile program itself."""


class LayoutError(CompileError):
    """A fragment that cannot be spread over the threads in the way its uses need."""


class ScheduleError(CompileError):
    """A schedule that is malformed, or that would change the program's result."""


class DeadlockError(ScheduleError):
    """A schedule whose roles would wait for each other for ever."""


class ResourceError(ScheduleError):
    """A schedule that needs more registers, shared memory or barriers than a block has."""
