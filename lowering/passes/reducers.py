"""Turns the updates that a parallel loop makes to a reducer into a tile and its reduction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import (
    Buffer,
    Fill,
    Operator,
    Parallel,
    Program,
    Reduce,
    Stmt,
    Store,
)
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.passes.rewriting import Additions, as_one
from torch_tilescale.lowering.select.operators import combine, neutral


@dataclass(frozen=True, eq=False)
class Reducer(Stmt):
    """Declares that many iterations of a parallel loop may update one element of the fragment."""

    fragment: Buffer
    operator: Operator


def expand_reducers(program: Program) -> Program:
    reducers = {s.fragment.name: s for s in walk.walk(program.body) if isinstance(s, Reducer)}
    new = Additions(program)

    def expanded(stmt: Stmt) -> Sequence[Stmt]:
        if not isinstance(stmt, Parallel):
            return [] if isinstance(stmt, Reducer) else [stmt]
        loop, before, after = stmt, [], []
        for reducer in (reducers[name] for name in sorted(walk.writes([loop]) & set(reducers))):
            for update in _updates(loop, reducer.fragment):
                shares = new.tile(reducer.fragment, loop.extents, "fragment", update)
                start = identity(reducer.operator, shares.dtype)
                before.append(Fill(shares.whole(), start, where=update.where))
                after += _gathered(new, loop, update, shares, reducer)
                loop = _redirected(loop, update, shares)
        return as_one(stmt, [*before, loop, *after]) if before else [stmt]

    if not reducers:
        return program
    return replace(program, body=walk.transform(program.body, expanded), buffers=new.buffers)


def identity(operator: Operator, dtype: str) -> Expr:
    """An infinity and not a NaN, since the program may see it."""
    numbers_only: dict[Operator, Operator] = {"max": "max_or_nan", "min": "min_or_nan"}
    return neutral(numbers_only.get(operator, operator), dtype)


def _updates(loop: Parallel, reducer: Buffer) -> list[Store]:
    """One for each way of indexing. A store that does not read the element just sets it."""
    found: list[Store] = []
    for stmt in walk.walk(loop.body):
        is_update = isinstance(stmt, Store) and reducer.name in walk.own_reads(stmt)
        if is_update and isinstance(stmt, Store) and stmt.buffer is reducer:
            found += [stmt] * (not any(_is_at(stmt.indices, other) for other in found))
    return found


def _is_at(indices: Sequence[Expr], update: Store) -> bool:
    return all(map(scalar.same, indices, update.indices))


def _redirected(loop: Parallel, update: Store, shares: Buffer) -> Parallel:
    """Each iteration updates an element of its own."""

    def load(old: Expr) -> Expr:
        is_it = old.source.name == update.buffer.name and _is_at(old.indices, update)
        return shares.load(*loop.axes) if is_it else old

    def store(stmt: Stmt) -> list[Stmt]:
        if (
            isinstance(stmt, Store)
            and stmt.buffer is update.buffer
            and _is_at(stmt.indices, update)
        ):
            value = scalar.rewrite(stmt.value, scalar.Load, load)
            return [replace(stmt, buffer=shares, indices=loop.axes, value=value)]
        return [stmt]

    return replace(loop, body=walk.transform(loop.body, store))


def _gathered(
    new: Additions, loop: Parallel, update: Store, shares: Buffer, reducer: Reducer
) -> list[Stmt]:
    """Reduces along the axes that the index leaves out, and adds the rest to the reducer."""
    fragment, where, steps = reducer.fragment, update.where, list[Stmt]()
    used = set().union(*map(scalar.variables, update.indices))
    inner = {stmt.var for stmt in walk.walk(loop.body) if hasattr(stmt, "var")}
    kept = [n if axis in used else 1 for axis, n in zip(loop.axes, loop.extents, strict=True)]
    plain = all(
        i in set(loop.axes) or not scalar.variables(i) & set(loop.axes) for i in update.indices
    )
    if used & inner or walk.loaded(update.indices) or not plain:
        raise ProgramError(
            f"Each index of the reducer {fragment.name} must be one of the loop's own, or the same "
            "throughout the loop.",
            where,
            details="For other indices, use T.atomic_add on a shared tile.",
        )
    for dim in reversed([d for d, n in enumerate(kept) if n != loop.extents[d]]):
        extents = (*shares.extents[:dim], 1, *shares.extents[dim + 1 :])
        fewer = new.tile(fragment, extents, "fragment", update)
        steps.append(
            Reduce(shares.whole(), fewer.whole(), reducer.operator, dim, True, where=where)
        )
        shares = fewer
    axes = new.axes(len(kept))
    indices = tuple(
        scalar.substitute(i, dict(zip(loop.axes, axes, strict=True))) for i in update.indices
    )
    total = combine(reducer.operator, fragment.load(*indices), shares.load(*axes))
    store = Store(fragment, indices, total, where=where)
    return [*steps, Parallel(axes, tuple(kept), (store,), where=where)]
