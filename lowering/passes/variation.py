"""Which values differ from thread to thread, and from block to block along each grid axis."""

from collections import defaultdict
from collections.abc import Iterable

from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import (
    Body,
    For,
    Invoke,
    Let,
    Parallel,
    Program,
    Stmt,
    TryCancel,
)
from torch_tilescale.lowering.ir.scalar import Expr

THREAD = -1


class Variation:
    """`of(exprs)` gives grid axes, and THREAD, for whatever the values may depend on.

    With `in_cluster`, only differences between the blocks of one cluster count. Without
    `through_tensors`, a number that is looked up in a tensor counts as the same everywhere.
    """

    def __init__(
        self, program: Program, in_cluster: bool = False, through_tensors: bool = True
    ) -> None:
        tensors = {name for name, b in program.buffers.items() if b.space == "global"}
        self._opaque = set() if through_tensors else tensors
        self._cluster_dims = dict(
            zip(program.block_axes, program.cluster_dims if in_cluster else (), strict=False)
        )
        self._sources: dict[str, set[int]] = defaultdict(set)
        for number, axis in enumerate(program.block_axes):
            self._sources[axis.name] = set() if self._cluster_dims.get(axis) == 1 else {number}
        self._sources[program.thread.name] = {THREAD}
        self._axes, written = range(len(program.grid)), walk.writes(program.body)
        self._locals = {name for name, b in program.buffers.items() if b.space == "local"}
        alike = _multicast_answers(program) if in_cluster else set()
        for name in written - self._locals - alike:
            self._sources[name] = set(self._axes)
        while self._spread(program.body, set()):
            pass

    def of(self, exprs: Iterable[Expr]) -> set[int]:
        exprs = list(exprs)
        if self._cluster_dims:
            exprs = [scalar.rewrite(e, scalar.tirx.FloorDiv, self._without_rank) for e in exprs]
        if self._opaque:
            exprs = [scalar.rewrite(e, scalar.Load, self._without_lookup) for e in exprs]
        names = {v.name for expr in exprs for v in scalar.variables(expr)} | walk.loaded(exprs)
        return {source for name in names for source in self._sources[name]}

    def _without_lookup(self, load: Expr) -> Expr:
        return scalar.const(0, scalar.dtype_of(load)) if load.source.name in self._opaque else load

    def _without_rank(self, quotient: Expr) -> Expr:
        """An index that is divided by its cluster's extent is the same all over the cluster."""
        extent, divisor = self._cluster_dims.get(quotient.a), scalar.as_int(quotient.b)
        return quotient.b if extent and divisor and divisor % extent == 0 else quotient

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
            if isinstance(stmt, Invoke):
                sources |= {THREAD, *self._axes}
            for name in [*names, *walk.own_writes(stmt) & self._locals]:
                changed |= not sources <= self._sources[name]
                self._sources[name] |= sources
            changed |= self._spread(walk.children(stmt), sources)
        return changed


def _multicast_answers(program: Program) -> set[str]:
    """The buffers that hold nothing else, and so are the same in every block of a cluster."""
    others = (s for s in walk.walk(program.body) if not (isinstance(s, TryCancel) and s.multicast))
    return walk.writes(program.body).difference(*map(walk.own_writes, others))
