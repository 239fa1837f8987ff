"""Which values differ from thread to thread, and from block to block along each grid axis."""

from collections import defaultdict
from collections.abc import Iterable

from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import Body, For, Let, Parallel, Program, Stmt
from torch_tilescale.lowering.ir.scalar import Expr

THREAD = -1


class Variation:
    """`of(exprs)` gives grid axes, and THREAD, for whatever the values may depend on."""

    def __init__(self, program: Program) -> None:
        self._sources: dict[str, set[int]] = defaultdict(set)
        for number, axis in enumerate(program.block_axes):
            self._sources[axis.name] = {number}
        self._sources[program.thread.name] = {THREAD}
        written = walk.writes(program.body)
        self._locals = {name for name, b in program.buffers.items() if b.space == "local"}
        for name in written - self._locals:
            self._sources[name] = set(range(len(program.grid)))
        while self._spread(program.body, set()):
            pass

    def of(self, exprs: Iterable[Expr]) -> set[int]:
        exprs = list(exprs)
        names = {v.name for expr in exprs for v in scalar.variables(expr)} | walk.loaded(exprs)
        return {source for name in names for source in self._sources[name]}

    def of_statement(self, stmt: Stmt) -> set[int]:
        found = self.of(walk.expressions(stmt))
        return found.union(*(self._sources[name] for name in walk.own_reads(stmt)))

    def _spread(self, body: Body, control: set[int]) -> bool:
        changed = False
        for stmt in body:
            sources = control | self.of_statement(stmt)
            names = [stmt.var.name] if isinstance(stmt, (For, Let)) else []
            if isinstance(stmt, Parallel):
                sources |= {THREAD}
            if (region := walk.target(stmt)) and region.buffer.name in self._locals:
                names = [region.buffer.name]
            for name in names:
                changed |= not sources <= self._sources[name]
                self._sources[name] |= sources
            changed |= self._spread(walk.children(stmt), sources)
        return changed
