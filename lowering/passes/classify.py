"""Decides which hardware can run each copy."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch_tilescale.lowering.dtypes import HALF_FLOATS
from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.bounds import Bounds
from torch_tilescale.lowering.ir.nodes import (
    Body,
    Buffer,
    Copy,
    Engine,
    For,
    Gemm,
    Program,
    Region,
    Stmt,
    While,
)
from torch_tilescale.lowering.ir.peers import at_home, is_remote
from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.lowering.layout.boxes import boxes_for
from torch_tilescale.lowering.machine import TMA_MAX_RANK
from torch_tilescale.lowering.passes.bulk_copies import against_bulk

_BEST_FIRST: tuple[Engine, ...] = ("tma", "cp_async", "sync")


def is_aligned(program: Program, tensor: Buffer) -> bool:
    """Whether every row starts on 16 bytes. Run-time strides are checked at the launch."""
    *outer, inner = map(scalar.as_int, tensor.strides)
    return (
        tensor.name not in program.unaligned
        and inner == 1
        and all(
            stride is None
            or scalar.as_int(size) == 1
            or (stride > 0 and stride * tensor.element_bytes % ALIGNMENT == 0)
            for stride, size in zip(outer, tensor.shape, strict=False)
        )
    )


def vector_width(program: Program, bounds: Bounds, region: Region) -> int:
    """How many neighbouring elements of the region one aligned access can move."""
    buffer = region.buffer
    if buffer.space == "local" or (buffer.space == "global" and not is_aligned(program, buffer)):
        return 1
    width = math.gcd(ALIGNMENT // buffer.element_bytes, region.extents[-1])
    if buffer.space == "shared":
        width = math.gcd(width, buffer.extents[-1])
    while not bounds.divides(width, region.origin[-1]):
        width //= 2
    return width


def classify_copies(program: Program) -> Program:
    copies = [stmt for stmt in walk.walk(program.body) if isinstance(stmt, Copy)]
    copied = frozenset(region.buffer.name for copy in copies for region in (copy.src, copy.dst))
    return replace(program, body=_Classifier(program).body(program.body, ()), copied=copied)


def engine_of(program: Program, load: Copy) -> Engine:
    return _Classifier(program).engine(load, ())


class _Classifier:
    def __init__(self, program: Program) -> None:
        self._program, self._bounds = program, Bounds(program)
        self._written = walk.writes(program.body)

    def body(self, body: Body, loops: tuple[Stmt, ...]) -> Body:
        def one(stmt: Stmt) -> Stmt:
            if isinstance(stmt, Copy):
                if stmt.to_tf32 and self._rounds_later(stmt.dst.buffer):
                    stmt = replace(stmt, to_tf32=False, prefer=None)
                return replace(stmt, engine=self.engine(stmt, loops))
            inner = (*loops, stmt) if isinstance(stmt, (For, While)) else loops
            return walk.map_bodies(stmt, lambda nested: self.body(nested, inner))

        return tuple(map(one, body))

    def _rounds_later(self, tile: Buffer) -> bool:
        """With no TMA, a tile that only mma.sync reads is rounded on its way there."""
        readers = (s for s in walk.walk(self._program.body) if tile.name in walk.own_reads(s))
        by_mma = all(isinstance(stmt, Gemm) and stmt.engine == "mma" for stmt in readers)
        return by_mma and self._program.machine.is_portable

    def engine(self, copy: Copy, loops: tuple[Stmt, ...]) -> Engine:
        obstacles = {
            "tma": self._against_tma(copy, loops),
            "cp_async": self._against_cp_async(copy),
        }
        allowed = _BEST_FIRST[_BEST_FIRST.index(copy.engine) :]
        for engine in [copy.prefer] if copy.prefer else allowed:
            obstacle = next(obstacles.get(engine, iter(())), None)
            if obstacle is None:
                return engine
        if copy.to_tf32:
            raise ProgramError(f"Only TMA rounds to TF32, but {obstacle}.", copy.where)
        raise ProgramError(
            f"This copy prefers {copy.prefer!r}, but {obstacle}.",
            copy.where,
            details="Remove prefer_instruction, and the compiler picks an instruction that fits.",
        )

    def _against_vectors(self, region: Region) -> Iterator[str]:
        buffer = region.buffer
        if buffer.space == "global" and not is_aligned(self._program, buffer):
            yield f"the rows of {buffer.name} are not contiguous from a multiple of 16 bytes"
        if vector_width(self._program, self._bounds, region) * buffer.element_bytes < ALIGNMENT:
            yield f"the tile's rows in {buffer.name} may not start and end on multiples of 16 bytes"

    def _against_cp_async(self, copy: Copy) -> Iterator[str]:
        if (copy.src.buffer.space, copy.dst.buffer.space) != ("global", "shared"):
            yield "it does not go from global to shared memory"
        if copy.src.buffer.dtype != copy.dst.buffer.dtype:
            yield "it converts between types"
        if copy.src.buffer.name in self._written:
            yield f"the kernel also writes {copy.src.buffer.name}"
        yield from self._against_vectors(copy.src)
        yield from self._against_vectors(copy.dst)

    def _against_tma(self, copy: Copy, loops: tuple[Stmt, ...]) -> Iterator[str]:
        if self._program.machine.is_portable:
            yield f"the target {self._program.arch} has no TMA"
        stores = copy.dst.buffer.space == "global"
        tensor, tile = (copy.dst, copy.src) if stores else (copy.src, copy.dst)
        yield from self._against_store(copy, loops) if stores else self._against_cp_async(copy)
        if is_remote(tensor):
            yield from against_bulk(self._bounds, tensor, tile)
            return
        if len(tensor.extents) > TMA_MAX_RANK:
            yield f"{tensor.buffer.name} has more than {TMA_MAX_RANK} dimensions"
        if tile.buffer.space == "fragment":
            return  # Its layout settles the rest.
        if tile.extents[-2:] != tile.buffer.extents[-2:] or set(tile.extents[:-2]) - {1}:
            yield f"it does not cover exactly one matrix of {tile.buffer.name}"
        if boxes_for(tile.buffer.shared_layout) is None:
            yield f"no boxes of up to 256 x 256 elements cover {tile.buffer.name}"

    def _against_store(self, copy: Copy, loops: tuple[Stmt, ...]) -> Iterator[str]:
        src, dst = copy.src.buffer, copy.dst.buffer
        if copy.atomic:
            if not src.dtype == dst.dtype == "float32":
                yield "TMA adds only float32 to float32"
        elif src.dtype == dst.dtype == "float32" and copy.prefer == "tma":
            pass  # A fragment then needs twice the staging, so it goes this way only on request.
        elif not (dst.dtype in HALF_FLOATS if src.space == "fragment" else src.dtype == dst.dtype):
            yield "TMA stores fragments as 16-bit floats or float32, and converts no shared tile"
        if src.space not in ("shared", "fragment"):
            yield "it does not start from a shared tile or a fragment"
        yield from self._against_vectors(copy.dst)
        if (scalar.as_int(dst.shape[-1]) or 0) * dst.element_bytes % ALIGNMENT:
            yield f"TMA would store past the ends of {dst.name}'s rows, to a multiple of 16 bytes"
        if any(self._bounds.range(start)[0] < 0 for start in at_home(copy.dst).origin):
            yield "its origin may be negative"
        # A TMA store is not ordered with any other access to the tensor, nor with itself.
        users = [
            stmt
            for stmt in walk.walk(self._program.body)
            if dst.name in walk.own_reads(stmt)
            or ((to := walk.target(stmt)) and to.buffer.name == dst.name)
        ]
        apart = copy.atomic or all(self._moves_on(copy.dst, loop) for loop in loops)
        if users != [copy] or not apart:
            yield f"other accesses to {dst.name} may touch the same elements"

    def _moves_on(self, region: Region, loop: Stmt) -> bool:
        """Whether each iteration's region lies past the one before."""
        if not isinstance(loop, For) or walk.loaded(region.origin):
            return False
        fixed = {*self._program.sizes, *self._program.block_axes}
        for start, extent in zip(region.origin, region.extents, strict=True):
            step = scalar.substitute(start, {loop.var: loop.var + loop.step}) - start
            only_this_loop = scalar.variables(start) - fixed == {loop.var}
            if only_this_loop and self._bounds.proves(step >= extent):
                return True
        return False
