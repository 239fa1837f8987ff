"""The kernel's grid, its loops and its named groups of statements."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch_tilescale.language.buffers import MAX_TILE_ELEMENTS
from torch_tilescale.language.builder import Annotations, Launch, current, here, mistake, settle
from torch_tilescale.language.values import Value, to_index
from torch_tilescale.lowering.ir import nodes, scalar
from torch_tilescale.lowering.machine import LARGEST_CLUSTER, WARP
from torch_tilescale.lowering.schedule.model import MAX_DEPTH, MAX_WARPS, WSID

Index = int | Value


def _hints(given: Sequence[str], defaults: Sequence[str]) -> Sequence[str]:
    """Names for a block's indices: the user's, if there is one for each."""
    if len(given) > 1 and len(given) != len(defaults):
        raise mistake(f"This names {len(given)} indices, and there are {len(defaults)}.")
    return given if len(given) == len(defaults) else defaults


def _one_or_all(variables: Sequence[scalar.Var]) -> Any:
    return Value(variables[0]) if len(variables) == 1 else tuple(map(Value, variables))


class Kernel:
    """`with T.Kernel(x, y) as (bx, by)` runs its body once for each tile of the grid.

    `threads` binds only a program that works thread by thread; otherwise the schedule decides.
    """

    def __init__(self, *grid: Index, threads: int = 128) -> None:
        if not 1 <= len(grid) <= 3:
            raise mistake(f"A grid has 1 to 3 dimensions, and this one has {len(grid)}.")
        if type(threads) is not int or threads % WARP or not 0 < threads <= MAX_WARPS * WARP:
            raise mistake(f"threads is {threads!r}; it must be a multiple of 32, up to 1024.")
        if any(isinstance(extent, int) and extent < 0 for extent in grid):
            raise mistake(f"The grid is {grid}; no extent may be negative.")
        self._grid, self._threads = tuple(map(to_index, grid)), threads
        self._cluster_dims: tuple[int, ...] = ()
        self._exit = contextlib.ExitStack()
        self.hints: Sequence[str] = ()

    def __enter__(self) -> Any:
        builder = current()
        if builder.frames:
            raise mistake("T.Kernel cannot stand inside another, a loop, a branch or a T.ws_op.")
        if builder.launch:
            builder.next_launch()
        hints = _hints(self.hints, ("bx", "by", "bz")[: len(self._grid)])
        axes = tuple(map(builder.variable, hints))
        self._launch = Launch(self._grid, axes, self._threads, here(), self._cluster_dims)
        builder.launch = self._launch
        self._frame = self._exit.enter_context(builder.block("kernel"))
        return _one_or_all(axes)

    def __exit__(self, *error: object) -> None:
        self._exit.close()
        self._launch.body = tuple(self._frame.body)


class ClusterKernel(Kernel):
    """A kernel whose blocks run in clusters of `cluster_dims` neighbours, which can reach each
    other's shared memory. The grid still counts blocks."""

    def __init__(self, *grid: Index, cluster_dims: int | Sequence[int], threads: int = 128) -> None:
        super().__init__(*grid, threads=threads)
        dims = tuple(cluster_dims) if isinstance(cluster_dims, Sequence) else (cluster_dims,)
        if not 1 <= len(dims) <= 3 or not all(type(n) is int and n > 0 for n in dims):
            raise mistake(
                f"cluster_dims is {cluster_dims!r}; it must be 1 to 3 positive constants."
            )
        if (size := math.prod(dims)) > LARGEST_CLUSTER:
            raise mistake(
                f"cluster_dims is {cluster_dims}, a cluster of {size} blocks; the most is "
                f"{LARGEST_CLUSTER}."
            )
        extents = [*map(scalar.as_int, self._grid), 1, 1]
        for axis, (extent, width) in enumerate(zip(extents, dims, strict=False)):
            if extent is not None and extent % width:
                raise mistake(
                    f"The grid has {extent} blocks along axis {axis}; it must be a multiple of "
                    f"the cluster's {width}."
                )
        self._cluster_dims = (*dims, 1, 1)[: len(grid)] if size > 1 else ()


def get_thread_binding(dim: int = 0) -> Value:
    """The thread's index among those that run this statement."""
    if dim != 0:
        raise mistake("Blocks have one dimension of threads.")
    return Value(current().thread)


class Loop:
    def trace(self, hints: Sequence[str]) -> Iterator[Any]:
        """Yield the loop's indices once, and emit the loop around what was traced meanwhile."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise mistake(
            "A kernel loop works only in a `for` statement of a @T.prim_func or @T.macro."
        )


@dataclass
class _Range(Loop):
    kind: Literal["serial", "unroll", "pipelined"]
    start: Index
    stop: Index | None
    step: int | None
    settings: dict[str, Any]

    def trace(self, hints: Sequence[str]) -> Iterator[Any]:
        builder, where = current(), here()
        start, stop = (0, self.start) if self.stop is None else (self.start, self.stop)
        step = 1 if self.step is None else self.step
        if type(step) is not int or step < 1:
            raise mistake(f"A loop's step is {step!r}; it must be a positive constant.")
        stages = self.settings.get("num_stages")
        if stages is not None and not (type(stages) is int and 0 <= stages <= MAX_DEPTH):
            raise mistake(f"num_stages is {stages!r}; it must be from 0 to {MAX_DEPTH}.")
        index = builder.variable(_hints(hints, ["i"])[0])
        limits = to_index(start), to_index(stop)
        builder.reads.use(limits, where)
        with builder.block("loop") as frame:
            yield Value(index)
        loop = nodes.For(index, *limits, tuple(frame.body), scalar.const(step), self.kind, stages)
        builder.emit(replace(loop, where=where), self.settings)


def serial(
    start: Index,
    stop: Index | None = None,
    step: int | None = None,
    *,
    annotations: Annotations = None,
) -> Loop:
    return _Range("serial", start, stop, step, settle(annotations))


def unroll(
    start: Index,
    stop: Index | None = None,
    step: int | None = None,
    *,
    annotations: Annotations = None,
) -> Loop:
    return _Range("unroll", start, stop, step, settle(annotations))


def Pipelined(
    start: Index,
    stop: Index | None = None,
    num_stages: int | None = None,
    *,
    annotations: Annotations = None,
) -> Loop:
    """A serial loop whose loads may run ahead, through `num_stages` versions of their buffers.

    By default the compiler chooses the number. 0 keeps the loads in step.
    """
    return _Range("pipelined", start, stop, None, settle(annotations, num_stages=num_stages))


class Parallel(Loop):
    """Independent iterations, shared among the threads to match the fragments they touch."""

    def __init__(self, *extents: int, annotations: Annotations = None) -> None:
        if not extents or not all(type(extent) is int and extent > 0 for extent in extents):
            raise mistake(f"T.Parallel has extents {extents}; they must be positive constants.")
        if math.prod(extents) > MAX_TILE_ELEMENTS:
            raise mistake(f"T.Parallel{extents} has over {MAX_TILE_ELEMENTS:,} iterations.")
        self._extents, self._settings = extents, settle(annotations)

    def trace(self, hints: Sequence[str]) -> Iterator[Any]:
        builder, where = current(), here()
        axes = tuple(map(builder.variable, _hints(hints, ["i"] * len(self._extents))))
        with builder.block("parallel") as frame:
            yield _one_or_all(axes)
        loop = nodes.Parallel(axes, self._extents, tuple(frame.body), where=where)
        builder.emit(loop, self._settings)


@contextlib.contextmanager
def ws_op(id: str) -> Iterator[None]:
    """Make the enclosed statements one operation of a schedule, or name a `while` scope."""
    builder, where, settings = current(), here(), settle({WSID: id})
    with builder.block("group") as frame:
        yield
    builder.emit(nodes.Group(tuple(frame.body), where=where), settings)
