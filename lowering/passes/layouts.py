"""Infers which thread holds each element of a fragment, and which runs each parallel iteration.

Gemms and annotations fix layouts. Copies, reductions and parallel loops pass them on to whatever
they touch. What nothing fixes is spread for wide, coalesced accesses.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torch_tilescale.lowering.errors import LayoutError, Location
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import (
    Body,
    Buffer,
    Copy,
    Gemm,
    Parallel,
    Program,
    Reduce,
    Scan,
    Stmt,
    Store,
)
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.ir.show import show_expr
from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.lowering.layout.fragment import FragmentLayout, coalesced
from torch_tilescale.lowering.layout.written import among
from torch_tilescale.lowering.machine import WARP
from torch_tilescale.lowering.passes.anchors import product_layouts, widened

# Up to this length, a row is quicker in one warp than it is with a barrier between several.
_SHORT_ROW = 128


def infer_layouts(program: Program) -> Program:
    plan = program.verified
    layouts = {}
    for name, role in plan.roles.items():
        operations = [node.id for node in plan.operations(name)]
        layouts[name] = layouts_for(program, operations, role.team_warps * WARP)
    return replace(program, fragment_layouts=layouts)


def layouts_for(
    program: Program, operations: Sequence[str], threads: int
) -> dict[str, FragmentLayout]:
    """The layouts of these operations' fragments and parallel loops, over this many threads."""
    body = tuple(stmt for stmt in walk.walk(program.body) if stmt.id in operations)
    try:
        return _Inference(program, body, threads, results_follow_sources=True).solve()
    except LayoutError as error:
        if not any(isinstance(stmt, Reduce) for stmt in walk.walk(body)):
            raise
        # At the price of a barrier, a reduction can deliver to the layout that its users need.
        try:
            return _Inference(program, body, threads, results_follow_sources=False).solve()
        except LayoutError:
            raise error from None


def fragment_accesses(
    program: Program, loop: Parallel
) -> Iterator[tuple[Buffer, Sequence[Expr], Stmt, bool]]:
    """Each fragment element that the loop uses: buffer, indices, statement, if it is written."""
    for stmt in walk.walk(loop.body):
        if isinstance(stmt, Store) and stmt.buffer.space == "fragment":
            yield stmt.buffer, stmt.indices, stmt, True
        for load in walk.own_loads(stmt):
            if (buffer := program.buffers[load.source.name]).space == "fragment":
                yield buffer, list(load.indices), stmt, False


def _loop_dims(loop: Parallel, buffer: Buffer, indices: Sequence[Expr]) -> list[int | None] | None:
    """The loop's dimension that runs along each of the buffer's, if the indices are that plain."""
    dims: list[int | None] = []
    for index, size in zip(indices, buffer.extents, strict=True):
        dim = next((d for d, axis in enumerate(loop.axes) if axis.same_as(index)), None)
        if size != 1 and (dim is None or dim in dims or loop.extents[dim] != size):
            return None
        dims.append(None if size == 1 else dim)
    return dims


class _Inference:
    def __init__(
        self, program: Program, body: Body, threads: int, results_follow_sources: bool
    ) -> None:
        self._program, self._threads = program, threads
        self._results_follow_sources = results_follow_sources
        self._statements = list(walk.walk(body))
        self._loops = [s for s in self._statements if isinstance(s, Parallel)]
        self._reduces = any(isinstance(stmt, (Reduce, Scan)) for stmt in self._statements)
        self._scans = any(isinstance(stmt, Scan) for stmt in self._statements)
        self._layouts: dict[str, FragmentLayout] = {}
        self._origins: dict[str, Location | None] = {}

    def solve(self) -> dict[str, FragmentLayout]:
        gemms = [stmt for stmt in self._statements if isinstance(stmt, Gemm)]
        for gemm in sorted(gemms, key=lambda gemm: gemm.split is None):  # Policies go first.
            self._anchor(gemm)
        touched = sorted(walk.touches(tuple(self._statements)))
        for name in filter(self._program.written_layouts.__contains__, touched):
            self._obey(name)
        self._give_scalars_to_all(touched)
        fragments = (
            b for name in touched if (b := self._program.buffers[name]).space == "fragment"
        )
        free = [(buffer.name, buffer.extents, buffer.where) for buffer in fragments]
        free += [(loop.key, loop.extents, loop.where) for loop in self._loops]
        # The largest go first: a row's layout follows from its matrix's, but not the reverse.
        for key, shape, where in sorted(free, key=lambda item: -math.prod(item[1])):
            self._propagate()
            if key not in self._layouts and (wider := self._from_its_columns(key)):
                self._fix(key, wider, where)
            if key not in self._layouts:
                vector, lanes = self._vector(key), self._lanes(shape)
                self._fix(key, coalesced(shape, self._threads, vector, lanes, self._scans), where)
        self._propagate()
        for loop in self._loops:
            self._check(loop)
            self._check_repeats(loop)
        return self._layouts

    def _from_its_columns(self, key: str) -> FragmentLayout | None:
        """A fragment that meets a product in some of its columns is a wider accumulator."""
        for loop in self._loops:
            layout = self._layouts.get(loop.key)
            for buffer, *_ in fragment_accesses(self._program, loop):
                if layout and buffer.name == key and (wider := widened(layout, buffer.extents)):
                    return wider
        return None

    def _obey(self, name: str) -> None:
        layout, where = self._program.written_layouts[name]
        if layout.threads > self._threads:
            raise LayoutError(
                f"The layout of {name} needs threads {layout.holders[0]} to {layout.holders[-1]}, "
                f"and {self._threads} threads run the statements that use it.",
                where,
            )
        self._fix(name, among(layout, self._threads), where)

    def _give_scalars_to_all(self, touched: Sequence[str]) -> None:
        """A fragment that is read outside any parallel loop has one element, in every thread."""
        for stmt in walk.walk(_outside_loops(self._program)):
            for name in sorted(walk.loaded(walk.expressions(stmt)).intersection(touched)):
                if (buffer := self._program.buffers[name]).space == "fragment":
                    if buffer.whole().size > 1:
                        raise LayoutError(f"{name} is spread over the threads.", stmt.where)
                    self._fix(name, coalesced(buffer.extents, self._threads, 1), stmt.where)

    def _vector(self, key: str) -> int:
        """Where rows are reduced, tiles of one size tend to share a layout. It should then move
        the narrowest of their tensors' types in the widest accesses."""
        if (fragment := self._program.buffers.get(key)) is None:
            return 1
        tensors = [
            tensor.buffer.element_bytes
            for copy in self._statements
            if self._reduces and isinstance(copy, Copy)
            for tensor, tile in ((copy.src, copy.dst), (copy.dst, copy.src))
            if (tensor.buffer.space, tile.buffer.space) == ("global", "fragment")
            and tile.shape == fragment.whole().shape
        ]
        return ALIGNMENT // min([fragment.element_bytes, *tensors])

    def _lanes(self, shape: Sequence[int]) -> int:
        """The most threads for a row: one warp, so that shuffles can reduce it, unless that would
        leave warps with no row of their own."""
        if not self._reduces:
            return 0
        warps, rows = self._threads // WARP, math.prod(shape[:-1])
        at_once = max(n for n in range(1, min(warps, rows) + 1) if warps % n == 0)
        return WARP if shape[-1] <= _SHORT_ROW else self._threads // at_once

    def _fix(self, key: str, layout: FragmentLayout, where: Location | None) -> None:
        if self._layouts.setdefault(key, layout).merged() != layout.merged():
            raise LayoutError(
                f"Two statements need {key} spread over the threads in different ways.",
                self._origins[key],
                where,
                details="Copy it through a shared tile into a second fragment.",
            )
        self._origins.setdefault(key, where)

    def _anchor(self, gemm: Gemm) -> None:
        a, c = gemm.a.buffer, gemm.c.buffer
        known = self._layouts.get(c.name)
        result, left = product_layouts(self._program, gemm, self._threads, known)
        self._fix(c.name, result.reshaped(c.extents), gemm.where)
        if a.space == "fragment":
            self._fix(a.name, left.reshaped(a.extents), gemm.where)

    def _propagate(self) -> None:
        known = -1
        while known != len(self._layouts):
            known = len(self._layouts)
            for stmt in self._statements:
                if isinstance(stmt, Parallel):
                    self._through_loop(stmt)
                elif isinstance(stmt, Reduce) and self._results_follow_sources:
                    self._through_reduction(stmt)
                elif (
                    isinstance(stmt, Copy)
                    and stmt.src.buffer.space == stmt.dst.buffer.space == "fragment"
                ):
                    for one, other in ((stmt.src, stmt.dst), (stmt.dst, stmt.src)):
                        if layout := self._layouts.get(one.buffer.name):
                            self._fix(other.buffer.name, layout.reshaped(other.extents), stmt.where)

    def _through_reduction(self, reduce: Reduce) -> None:
        """A result that has another layout already is brought to it through shared memory."""
        layout = self._layouts.get(reduce.src.buffer.name)
        if layout and reduce.dst.buffer.name not in self._layouts:
            lines = layout.project([d for d in range(len(layout.shape)) if d != reduce.dim])
            self._fix(reduce.dst.buffer.name, lines.reshaped(reduce.dst.extents), reduce.where)

    def _through_loop(self, loop: Parallel) -> None:
        plain = [
            (buffer, dims)
            for buffer, indices, _, _ in fragment_accesses(self._program, loop)
            if (dims := _loop_dims(loop, buffer, indices)) is not None
        ]
        for buffer, dims in plain:
            spans_loop = math.prod(buffer.extents) == math.prod(loop.extents)
            if spans_loop and buffer.name in self._layouts and loop.key not in self._layouts:
                order = [dims.index(d) if d in dims else None for d in range(len(loop.axes))]
                self._fix(loop.key, self._layouts[buffer.name].project(order), loop.where)
        for buffer, dims in plain if loop.key in self._layouts else ():
            if buffer.name not in self._layouts:
                self._fix(buffer.name, self._layouts[loop.key].project(dims), loop.where)

    def _check(self, loop: Parallel) -> None:
        """Try every thread: it must hold what it uses, and write each copy of a result."""
        layout = self._layouts[loop.key]
        threads = np.array(layout.holders)[:, None]
        points, runs = _table(layout, threads)
        checked = set()
        for buffer, indices, stmt, writes in fragment_accesses(self._program, loop):
            element = show_expr(buffer.load(*indices))
            held = self._layouts[buffer.name]
            dims = _loop_dims(loop, buffer, indices)
            whole = math.prod(buffer.extents) == math.prod(loop.extents)
            if (element, writes) in checked or (
                dims and held == layout.project(dims) and (whole or not writes)
            ):
                continue
            checked.add((element, writes))
            wanted = [
                scalar.tabulate(index, dict(zip(loop.axes, points, strict=True)))
                for index in indices
            ]
            problem: str | None
            if any(index is None for index in wanted):
                problem = "its indices must be plain arithmetic on the loop's own"
            else:
                wanted = [np.broadcast_to(index, runs.shape) for index in wanted]
                problem = _mismatch(held, threads, wanted, points, runs, writes)
            if problem:
                raise LayoutError(
                    f"This loop cannot use {element}: {problem}.",
                    self._origins[buffer.name],
                    stmt.where,
                    details=f"Copy {buffer.name} to a shared tile, which every thread can index.",
                )

    def _check_repeats(self, loop: Parallel) -> None:
        """To keep a fragment's copies alike, several threads run each iteration, not in step."""
        program, written = self._program, walk.writes(loop.body)
        repeated = self._layouts[loop.key].copies > 1
        if not repeated or all(program.buffers[name].space != "fragment" for name in written):
            return
        loaded = walk.loaded(x for stmt in walk.walk(loop.body) for x in walk.expressions(stmt))
        outside = _outside_loops(program)
        for name in sorted(written & loaded):
            space = program.buffers[name].space
            if space in ("global", "shared") or (space == "local" and name in walk.reads(outside)):
                raise LayoutError(
                    "Several threads run each iteration of this loop, since it writes a fragment "
                    f"that they all hold, so it cannot also update {name}.",
                    loop.where,
                    details=f"Update {name} in a T.Parallel loop of its own.",
                )


def _outside_loops(program: Program) -> Body:
    return walk.transform(program.body, lambda s: [] if isinstance(s, Parallel) else [s])


def _table(layout: FragmentLayout, threads: Any) -> tuple[list[Any], Any]:
    """The indices in each register of each thread, and where those lie inside the shape."""
    shape = (len(threads), layout.registers)
    points = [np.broadcast_to(i, shape) for i in layout.element(threads, np.arange(shape[1]))]
    return points, np.all([p < size for p, size in zip(points, layout.shape, strict=True)], axis=0)


def _mismatch(
    held: FragmentLayout,
    threads: Any,
    wanted: list[Any],
    iterations: list[Any],
    runs: Any,
    writes: bool,
) -> str | None:
    """`wanted` and `iterations` hold indices, by thread and round, that count where `runs`."""
    registers = np.broadcast_to(held.register([index[0] for index in wanted]), runs.shape)
    found = [*held.element(threads, registers), np.isin(threads, held.holders)]
    if any((np.not_equal(a, b) & runs).any() for a, b in zip(found, [*wanted, True], strict=True)):
        return "the thread that runs an iteration does not hold that element"
    if not writes:
        return None
    points, exists = _table(held, np.array(held.holders)[:, None])
    counts = np.zeros(exists.shape, dtype=int)
    np.add.at(counts, (np.broadcast_to(held.local(threads), runs.shape)[runs], registers[runs]), 1)
    written = np.zeros(held.covered, dtype=bool)
    written[tuple(index[runs] for index in wanted)] = True
    if len(np.unique(np.stack(iterations, axis=-1)[runs], axis=0)) > written.sum():
        return "several iterations write it"
    if (counts != (written[tuple(points)] & exists)).any():
        return "some threads' copies of it would go stale"
    return None
