"""Gemms that each warp runs alone and at once: by mma.sync, or in full precision by FMA."""

import operator
from collections.abc import Callable
from dataclasses import replace

from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import assign, do, repeat, when
from torch_tilescale.lowering.ir.nodes import Body, Buffer, Declare, Fill, For, Gemm, Region, Stmt
from torch_tilescale.lowering.ir.scalar import Expr, tirx
from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.lowering.layout.products import PIECE_REGISTERS, warp_columns
from torch_tilescale.lowering.machine import MMA_COLUMNS, WARP
from torch_tilescale.lowering.passes.classify import vector_width
from torch_tilescale.lowering.select.elementwise import Scalars, for_each_run, lower_fill
from torch_tilescale.lowering.select.site import Site
from torch_tilescale.lowering.select.wgmma import PTX_TYPES, words

# An instruction's operands are matrices of 8 rows of M or N by 16 bytes of K, a word a lane each.
_SIDE, _WORD_BYTES = 8, 4
_A_MATRICES, _B_MATRICES = 4, 2

# An index along M or N, and one along K.
_Place = tuple[Expr, Expr]
# Where a matrix with this number starts.
_Corner = Callable[[Expr], _Place]


class _SharedOperand:
    """A or B, indexed by its `outer` dimension, M or N, and then by K."""

    def __init__(self, site: Site, region: Region, rows_along_k: bool) -> None:
        self._site, self._tile, self._rows_along_k = site, region.buffer, rows_along_k
        self._region = replace(region, origin=tuple(map(Scalars(site).value, region.origin)))
        self._run = ALIGNMENT // self._tile.element_bytes

    def _offset(self, outer: Expr, depth: Expr) -> Expr:
        *leading, top, left = self._region.origin
        row, column = (depth, outer) if self._rows_along_k else (outer, depth)
        return self._site.offset(self._tile, [*leading, top + row, left + column])

    def element(self, outer: Expr, depth: Expr) -> Expr:
        return self._site.flat(self._tile).load(self._offset(outer, depth))

    def load(self, into: Buffer, start: Expr, count: int, base: _Place, corner: _Corner) -> Body:
        """Fills a word for each of `count` matrices, from word `start` of `into` on. Their corners
        count from `base`, which is the same in every lane."""
        site, lane = self._site, self._site.role.thread % WARP
        aligned = vector_width(site.program, site.bounds, self._region) == self._run
        if aligned and (self._tile.element_bytes == 2 or not self._rows_along_k):
            outer, depth = corner(lane // _SIDE % count)
            # Whole matrices of rows leave the swizzle as it is, so they become an immediate.
            if self._rows_along_k:
                row, further = (outer + base[0], depth + lane % _SIDE), base[1]
            else:
                row, further = (outer + lane % _SIDE, depth + base[1]), base[0]
            address = site.flat(self._tile).address(self._offset(*row))
            distance = site.bounds.simplify(further * self._tile.shared_layout.row_bytes)
            primitive = f"ldmatrix<{count}, {str(self._rows_along_k).lower()}>"
            body: Body = (do(primitive, self.words(into, start), address, distance),)
        else:  # ldmatrix reads aligned rows, and transposes only 16-bit values.
            in_word = _WORD_BYTES // self._tile.element_bytes

            def one(index: Expr) -> list[Stmt]:
                outer, depth = map(operator.add, base, corner(index // in_word))
                value = self.element(
                    outer + lane // 4, depth + lane % 4 * in_word + index % in_word
                )
                return [assign(into, value, start * in_word + index)]

            body = repeat(count * in_word, one, "element", site.bounds)
        if self._tile.dtype == "float32":
            body += (do(f"round_to_tf32<{count}>", self.words(into, start)),)
        return body

    def words(self, registers: Buffer, start: Expr | int) -> Expr:
        return words(registers, start * (_WORD_BYTES // self._tile.element_bytes))

    def registers(self, name: str, count: int) -> Buffer:
        elements = count * _WORD_BYTES // self._tile.element_bytes
        return self._site.temporary(f"{self._tile.name}.{name}{count}", elements, self._tile.dtype)


def lower_warp_gemm(site: Site, gemm: Gemm) -> Body:
    zero = Fill(gemm.c, scalar.const(0, gemm.c.buffer.dtype))
    clear = when(site.bounds.simplify(Scalars(site).value(gemm.clear)), lower_fill(site, zero))
    return clear + (_by_fma(site, gemm) if gemm.engine == "fma" else _Mma(site, gemm).lower())


def _by_fma(site: Site, gemm: Gemm) -> Body:
    a = _SharedOperand(site, gemm.a, gemm.transpose_a)
    b = _SharedOperand(site, gemm.b, not gemm.transpose_b)
    result, depth, k = site.flat(gemm.c.buffer), scalar.var("depth"), gemm.mnk[2]
    site.bounds.assume(depth, 0, k - 1)

    def add(register: Expr, indices: list[Expr]) -> Body:
        product = tirx.Mul(a.element(indices[-2], depth), b.element(indices[-1], depth))
        return (assign(result, tirx.Add(result.load(register), product), register),)

    step = for_each_run(site, site.layouts[result.name], 1, add, in_registers=True)
    return (For(depth, scalar.const(0), scalar.const(k), step),)


class _Mma:
    """For each step along K, a warp loads A for all its strips, then passes along B's columns."""

    def __init__(self, site: Site, gemm: Gemm) -> None:
        self._site, self._gemm = site, gemm
        self._layout = site.layouts[gemm.c.buffer.name].squeezed()
        self._pieces = warp_columns(self._layout) // MMA_COLUMNS
        assert self._pieces, "a gemm fixes the layout of its result"
        self._strips = self._layout.registers // PIECE_REGISTERS // self._pieces
        self._first_row, self._first_column = self._layout.element(site.role.warp * WARP, 0)
        self._a = _SharedOperand(site, gemm.a, gemm.transpose_a)
        self._b = _SharedOperand(site, gemm.b, not gemm.transpose_b)
        self._at_once = 2 - self._pieces % 2  # One ldmatrix can serve two pieces.

    def lower(self) -> Body:
        return repeat(self._gemm.mnk[2] // self._gemm.depth, self._step, "depth", self._site.bounds)

    def _register(self, strip: Expr | int, piece: Expr | int) -> Expr:
        return scalar.lift((strip * self._pieces + piece) * PIECE_REGISTERS)

    def _distance(self, strip: Expr | int, piece: Expr | int) -> list[Expr]:
        """The rows and columns from a warp's first piece to this one."""
        return self._layout.element_of_first(self._register(strip, piece))

    def _step(self, step: Expr) -> Body:
        site, gemm, half = self._site, self._gemm, self._gemm.depth // 2
        depth = step * gemm.depth
        load_a, left = self._left(step)
        right = self._b.registers("columns", self._at_once * _B_MATRICES)
        kinds = ", ".join(f"ts::Operand::{PTX_TYPES[r.buffer.dtype]}" for r in (gemm.a, gemm.b))

        def columns(group: Expr) -> Body:
            def multiply(index: Expr) -> list[Stmt]:
                strip, piece = index % self._strips, index // self._strips
                register = self._register(strip, group * self._at_once + piece)
                sums = site.flat(gemm.c.buffer).address(register)
                operands = left(strip), self._b.words(right, piece * _B_MATRICES)
                return [do(f"mma<{kinds}>", sums, *operands)]

            load_b = self._b.load(
                right,
                scalar.const(0),
                self._at_once * _B_MATRICES,
                (self._distance(0, group * self._at_once)[1], depth),
                lambda matrix: (self._first_column + matrix // 2 * _SIDE, matrix % 2 * half),
            )
            count = self._strips * self._at_once
            return Declare(right), *load_b, *repeat(count, multiply, "piece", site.bounds)

        return load_a + repeat(self._pieces // self._at_once, columns, "group", site.bounds)

    def _left(self, step: Expr) -> tuple[Body, Callable[[Expr], Expr]]:
        """What brings this step's part of A into registers, and where each strip's words are."""
        site, gemm, a = self._site, self._gemm, self._a
        if gemm.a.buffer.space == "fragment":
            held, steps = site.flat(gemm.a.buffer), gemm.mnk[2] // gemm.depth
            return (), lambda strip: a.words(held, (strip * steps + step) * _A_MATRICES)
        held = a.registers("rows", self._strips * _A_MATRICES)

        def load(strip: Expr) -> Body:
            half = gemm.depth // 2
            return a.load(
                held,
                strip * _A_MATRICES,
                _A_MATRICES,
                (self._distance(strip, 0)[0], step * gemm.depth),
                lambda matrix: (self._first_row + matrix % 2 * _SIDE, matrix // 2 * half),
            )

        body = Declare(held), *repeat(self._strips, load, "strip", site.bounds)
        return body, lambda strip: a.words(held, strip * _A_MATRICES)
