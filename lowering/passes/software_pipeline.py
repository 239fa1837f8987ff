"""Loops whose parts run some steps behind: a prologue, a steady state and an epilogue."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import assign, when
from torch_tilescale.lowering.ir.nodes import Body, Boundary, Buffer, Declare, For, Let, Stmt, While
from torch_tilescale.lowering.ir.scalar import Expr


@dataclass(frozen=True)
class Part:
    """`code(i)` is this part's code for iteration `i`. `idle` runs in the steps that skip it."""

    lag: int
    code: Callable[[Expr], Body]
    idle: Body = ()


@dataclass(frozen=True)
class SoftwarePipeline:
    """`shift` ends every step. `before_drain` runs once, when the last iteration has begun.
    A `rolled` epilogue is a loop, which keeps a deep pipeline's code short."""

    parts: Sequence[Part]
    shift: Body = ()
    before_drain: Body = ()
    rolled: bool = False

    @property
    def _depth(self) -> int:
        return max((part.lag for part in self.parts), default=0)

    def _step(self, now: Expr, runs: Callable[[int], Expr | bool]) -> Body:
        body: list[Stmt] = []
        for lag, group in itertools.groupby(self.parts, key=lambda part: part.lag):
            condition, parts = scalar.lift(runs(lag)), list(group)
            running = parts if scalar.as_int(condition) != 0 else []
            code = [stmt for part in running for stmt in part.code(now - lag)]
            body += when(condition, code, [stmt for part in parts for stmt in part.idle])
        return (*body, *self.shift, Boundary("step"))

    def _prologue(self, trips: Expr) -> Body:
        def step(now: int) -> Body:
            begun = self._step(scalar.const(now), lambda lag: lag <= now)
            return when(scalar.lift(now == 0 or trips > now), begun)

        return tuple(stmt for now in range(self._depth) for stmt in step(now))

    def _rolled_epilogue(self, trips: Expr) -> Body:
        extra, depth = scalar.var("draining"), self._depth

        def runs(lag: int) -> Expr | bool:
            tests = [extra < lag] * (lag < depth)
            tests += [trips + extra >= lag] * ((scalar.as_int(trips) or 0) < lag)
            return lag > 0 and scalar.all_of(tests)

        return (For(extra, scalar.const(0), scalar.const(depth), self._step(trips + extra, runs)),)

    def _epilogue(self, trips: Expr, least_trips: int) -> Body:
        if self.rolled and self._depth > 1:
            return self._rolled_epilogue(trips)

        def step(extra: int) -> Body:
            def runs(lag: int) -> Expr | bool:
                return lag > extra and (least_trips + extra >= lag or trips + extra >= lag)

            return self._step(trips + extra, runs)

        return tuple(stmt for extra in range(self._depth) for stmt in step(extra))

    def counted(self, loop: For, if_empty: Body) -> Body:
        """`loop` gives the limits. It starts at 0 if any part lags."""
        stop, setup = loop.stop, []
        if scalar.as_int(stop) is None:  # The body may change what the limit reads.
            stop = scalar.var(f"{loop.var.name}_end")
            setup.append(Let(stop, loop.stop, where=loop.where))
        body = list(self._prologue(stop))
        known = scalar.as_int(stop)
        if known is None or not self._depth or known > self._depth:
            index = scalar.var(loop.var.name)
            steady = self._step(index, lambda _: True)
            body.append(For(index, loop.start + self._depth, stop, steady, where=loop.where))
        body += self.before_drain + self._epilogue(stop, least_trips=1)
        if self._depth or if_empty:
            body = list(when(loop.start < stop, body, if_empty + self.before_drain))
        return (*setup, Boundary("scope"), *body, Boundary("scope"))

    def conditional(self, loop: While, counter: Buffer) -> Body:
        trips = counter.load(0)
        step = self._step(trips, lambda lag: lag == 0 or trips >= lag)
        return (
            Declare(counter),
            assign(counter, 0),
            Boundary("scope"),
            replace(loop, body=(*step, assign(counter, trips + 1))),
            *self.before_drain,
            *self._epilogue(trips, least_trips=0),
            Boundary("scope"),
        )
