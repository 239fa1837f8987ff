"""Notices a value that is used after the memory it was read from has changed.

A read is only an expression, which runs with the statement that uses it. Assigning it to a name
keeps its value. One that was put by in another way, such as in an object, would see later stores.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch_tilescale.lowering.errors import Location, ProgramError
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.scalar import Expr


@dataclass
class _OpenLoop:
    """`earlier` holds the buffers that were read before the loop, for a use inside it."""

    began: int
    earlier: dict[str, Location | None] = field(default_factory=dict)


class Reads:
    def __init__(self) -> None:
        self.clock = 0
        self._read_at: dict[Expr, int] = {}
        self._written_at: dict[str, tuple[int, Location | None]] = {}
        self._loops: list[_OpenLoop] = []

    def read(self, load: Expr) -> Expr:
        self._read_at[load] = self.clock
        return load

    def changeable(self, expr: Expr) -> list[Expr]:
        """The loads in an expression that a store could change."""
        return [load for load in scalar.loads(expr) if load in self._read_at]

    def use(self, exprs: Iterable[Expr], where: Location | None) -> None:
        for load in (load for expr in exprs for load in self.changeable(expr)):
            name, read_at = str(load.source.name), self._read_at[load]
            written_at, store = self._written_at.get(name, (0, None))
            if written_at > read_at:
                raise _stale(name, store, where)
            for loop in self._loops:
                if loop.began > read_at:
                    loop.earlier[name] = where

    def write(self, name: str, where: Location | None) -> None:
        self.clock += 1
        self._written_at[name] = self.clock, where
        for loop in self._loops:
            if name in loop.earlier:
                raise _stale(name, where, loop.earlier[name])

    def enter_loop(self) -> None:
        self.clock += 1
        self._loops.append(_OpenLoop(self.clock))

    def leave_loop(self) -> None:
        self._loops.pop()

    def written_since(self, clock: int) -> set[str]:
        return {name for name, (time, _) in self._written_at.items() if time > clock}


def _stale(name: str, store: Location | None, use: Location | None) -> ProgramError:
    return ProgramError(
        f"{name} is written between the place where a value is read from it and that value's use.",
        store,
        use,
        details="Assign the value to a plain name where it is read.",
    )
