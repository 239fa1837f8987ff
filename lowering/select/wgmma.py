"""Gemms as warpgroup matrix instructions. They are issued here, and waited for where needed."""

import textwrap
from dataclasses import dataclass

from torch_tilescale.lowering.dtypes import HALF_FLOATS
from torch_tilescale.lowering.errors import LayoutError
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import do, repeat, value_of
from torch_tilescale.lowering.ir.nodes import Body, Buffer, Call, Gemm, Let, Region, Stmt
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.layout.products import warpgroup_split
from torch_tilescale.lowering.machine import (
    WARPGROUP_WARPS,
    WGMMA_MAX_COLUMNS,
    WGMMA_ROWS,
)
from torch_tilescale.lowering.select.elementwise import Scalars
from torch_tilescale.lowering.select.matrix_stores import CUDA_TYPES
from torch_tilescale.lowering.select.site import Site

PTX_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float32": "tf32",
    "int8": "s8",
    "uint8": "u8",
}


@dataclass(frozen=True)
class _Instruction:
    """An operand is "transposed" when its rows in shared memory run along K. `transposed_a` is
    None when A comes from registers. Only 16-bit types have these forms."""

    columns: int
    depth: int
    a_dtype: str
    b_dtype: str
    transposed_a: bool | None
    transposed_b: bool

    @property
    def _kinds(self) -> tuple[str, str]:
        return PTX_TYPES[self.a_dtype], PTX_TYPES[self.b_dtype]

    @property
    def name(self) -> str:
        forms = {None: "r", False: "n", True: "t"}
        operands = forms[self.transposed_a] + forms[self.transposed_b]
        return f"wgmma_64x{self.columns}_{'_'.join(dict.fromkeys(self._kinds))}_{operands}"

    def _twin(self, flags: list[int]) -> str:
        if self.a_dtype not in HALF_FLOATS:
            formats = ", ".join(f"ts::host::Format::{kind}" for kind in self._kinds)
            return f"wgmma_k_major<{self.columns}, {formats}>"
        arguments = ", ".join(map(str, [self.columns, CUDA_TYPES[self.a_dtype], *flags]))
        return f"wgmma_{'rs' if self.transposed_a is None else 'ss'}<{arguments}>"

    def definition(self) -> str:
        count, kinds = self.columns // 2, ".".join(self._kinds)
        flags = [int(flag) for flag in (self.transposed_a, self.transposed_b) if flag is not None]
        modes = "".join(f", {flag}" for flag in flags if self.a_dtype in HALF_FLOATS)
        from_registers = self.transposed_a is None
        inputs = [f'"r"(a[{i}])' for i in range(4)] if from_registers else ['"l"(a)']
        b = count + len(inputs)
        a = ", ".join(f"%{i}" for i in range(count, b))
        accumulators = ", ".join(f"%{i}" for i in range(count))
        text = (
            f"{{ .reg .pred p; setp.ne.b32 p, %{b + 1}, 0; "
            f"wgmma.mma_async.sync.aligned.m64n{self.columns}k{self.depth}.f32.{kinds} "
            f"{{{accumulators}}}, {'{' + a + '}' if from_registers else a}, %{b}, p, 1, 1"
            f"{modes}; }}"
        )
        outputs = ", ".join(f"TS_ACC4(d,{i})" for i in range(0, count, 4))
        a_type = "const uint*" if from_registers else "uint64_t"
        lines = [
            f"TS_DEVICE void {self.name}(float* d, {a_type} a, uint64_t b, int accumulate) {{",
            "#ifdef TS_EMULATOR",
            f"  ts::{self._twin(flags)}(d, a, b, accumulate);",
            "#else",
            "  asm volatile(",
            *(f'      "{line} "' for line in textwrap.wrap(text, 108)),
            *textwrap.wrap(outputs, 116, initial_indent="      : ", subsequent_indent=" " * 8),
            f'      : {", ".join(inputs)}, "l"(b), "r"(accumulate));',
            "#endif",
            "}",
        ]
        return "\n".join(lines)


def pin(registers: Buffer) -> Stmt:
    """Keep the compiler from moving uses of a flat fragment across a fence or a wait."""
    if registers.dtype == "float32":
        return do(f"pin<{registers.extents[0]}>", registers.address(0))
    return do(f"pin<{registers.extents[0] // 2}>", words(registers, 0))


def words(registers: Buffer, index: Expr | int) -> Expr:
    return scalar.call(scalar.pointer_to("uint32"), "ts::as_words", registers.address(index))


def _is_streamed(site: Site, tile: Buffer) -> bool:
    """Whether the tile is in another slot each time this operation runs."""
    plan = site.program.verified
    scopes = (n for n in plan.outline.root.walk() if any(c.id == site.placed.id for c in n.body))
    siblings = (child for scope in scopes for child in scope.body if not child.is_loop)
    return tile.name in plan.pipeline_of and any(tile.name in node.writes for node in siblings)


class _SharedOperand:
    def __init__(self, site: Site, region: Region, transposed: bool) -> None:
        self._site, self._tile, self._transposed = site, region.buffer, transposed
        self._origin = [Scalars(site).value(start) for start in region.origin]
        layout = self._tile.shared_layout
        slab_bytes = layout.shape[-2] * layout.swizzle if transposed else 16
        start = site.plain_address(self._tile, [0] * len(layout.shape))
        descriptor = value_of(
            f"matrix_descriptor<{layout.swizzle}, {slab_bytes}>", start, dtype="uint64"
        )
        if not _is_streamed(site, self._tile):
            descriptor = value_of("afresh", descriptor, dtype="uint64")
        self.setup = Let(scalar.var(f"{self._tile.name}_descriptor", "uint64"), descriptor)

    def at(self, outer: Expr, depth: Expr) -> Expr:
        """The descriptor of the piece that starts at this M (or N) and K."""
        *leading, top, left = self._origin
        row, column = (depth, outer) if self._transposed else (outer, depth)
        offset = self._tile.shared_layout.plain_offset([*leading, top + row, left + column])
        size = self._site.bounds.simplify(offset * self._tile.element_bytes)
        return value_of("advance", self.setup.var, size, dtype="uint64")


def _instruction_columns(gemm: Gemm, width: int) -> int:
    """The widest instruction that covers a warpgroup's columns in equal pieces."""
    if width <= WGMMA_MAX_COLUMNS:
        return width
    step = 8 if gemm.transpose_b else gemm.b.buffer.shared_layout.slab_columns
    if width % step:
        raise LayoutError(
            f"A warpgroup has {width} columns of this product, and over {WGMMA_MAX_COLUMNS} they "
            f"must be a multiple of {step}.",
            gemm.where,
        )
    return max(n for n in range(step, WGMMA_MAX_COLUMNS + 1, step) if width % n == 0)


def lower_gemm(site: Site, gemm: Gemm) -> Body:
    m, n, k = gemm.mnk
    split = warpgroup_split(site.layouts[gemm.c.buffer.name].squeezed())
    assert split, "a gemm fixes the layout of its result"
    down, across = split
    height, width = m // down, n // across
    columns = _instruction_columns(gemm, width)
    result = site.flat(gemm.c.buffer)
    a_registers = site.flat(gemm.a.buffer) if gemm.a.buffer.space == "fragment" else None
    a = None if a_registers else _SharedOperand(site, gemm.a, gemm.transpose_a)
    b = _SharedOperand(site, gemm.b, not gemm.transpose_b)
    step, dtypes = gemm.depth, (gemm.a.buffer.dtype, gemm.b.buffer.dtype)
    instruction = _Instruction(
        columns, step, *dtypes, gemm.transpose_a if a else None, not gemm.transpose_b
    )
    site.needs.helpers[instruction.definition()] = None
    group = site.role.warp // WARPGROUP_WARPS
    keeps = site.bounds.simplify(scalar.tirx.Not(Scalars(site).value(gemm.clear)))

    def issue(depth: Expr, strip: Expr, piece: Expr) -> list[Stmt]:
        if a:
            left = a.at(group % down * height + strip * WGMMA_ROWS, depth * step)
        else:
            assert a_registers
            left = words(a_registers, strip * (k // 2) + depth * (step // 2))
        right = b.at(group // down * width + piece * columns, depth * step)
        target = result.address(strip * (width // 2) + piece * (columns // 2))
        return [Call(instruction.name, (target, left, right, scalar.tirx.any(keeps, depth > 0)))]

    def strips(depth: Expr) -> Body:
        def pieces(strip: Expr) -> Body:
            return repeat(
                width // columns, lambda piece: issue(depth, strip, piece), "piece", site.bounds
            )

        return repeat(height // WGMMA_ROWS, pieces, "strip", site.bounds)

    return (
        *(operand.setup for operand in (a, b) if operand),
        *(pin(fragment) for fragment in (a_registers, result) if fragment),
        do("wgmma_fence"),
        *repeat(k // step, strips, "depth", site.bounds),
        do("wgmma_commit"),
    )
