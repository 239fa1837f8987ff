"""Copies that the threads make themselves, in the widest accesses that alignment allows."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch_tilescale.lowering.dtypes import HALF_FLOATS
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import assign, do, registers, repeat, when
from torch_tilescale.lowering.ir.nodes import Body, Buffer, Copy, Declare, Region, Store
from torch_tilescale.lowering.ir.scalar import Expr, tirx
from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.lowering.layout.fragment import coalesced
from torch_tilescale.lowering.passes.classify import vector_width
from torch_tilescale.lowering.select.elementwise import (
    Scalars,
    for_each_run,
    is_first_copy,
    one_thread_each,
)
from torch_tilescale.lowering.select.site import Site

_Registers = tuple[Buffer, Expr]


def lower_vector_copy(site: Site, copy: Copy) -> Body:
    src, dst = copy.src, copy.dst
    spaces = (src.buffer.space, dst.buffer.space)
    if "local" in spaces or (src.size == 1 and "fragment" not in spaces):
        return _by_each_thread(site, src, dst)
    src, dst = (replace(r, origin=tuple(map(Scalars(site).value, r.origin))) for r in (src, dst))
    fragments = [r.buffer for r in (src, dst) if r.buffer.space == "fragment"]
    in_memory = [r for r in (src, dst) if r.buffer.space != "fragment"]
    width = math.gcd(ALIGNMENT, *(vector_width(site.program, site.bounds, r) for r in in_memory))
    layout = (
        site.layouts[fragments[0].name].squeezed()
        if fragments
        else coalesced(src.shape, site.threads, width)
    )
    width = math.gcd(width, layout.run)

    def add(register: Expr, indices: list[Expr]) -> Body:
        at, value = dst.element(indices), site.flat(src.buffer).load(register)
        target = site.flat(dst.buffer).address(site.offset(dst.buffer, at))
        return when(
            site.inside(dst.buffer, at),
            [do("atomic_add", target, scalar.cast(value, dst.buffer.dtype))],
        )

    def run(register: Expr, indices: list[Expr]) -> Body:
        def holder(region: Region, name: str) -> tuple[Body, _Registers]:
            if region.buffer.space == "fragment":
                return (), (site.flat(region.buffer), register)
            temporary = registers(f"{region.buffer.name}.{name}{width}", width, region.buffer.dtype)
            site.needs.buffers[temporary.name] = temporary
            return (Declare(temporary),), (temporary, scalar.const(0))

        body, loaded = holder(src, "in")
        if src.buffer.space != "fragment":
            body += _move(site, loaded, src.buffer, src.element(indices), width, loads=True)
        converted = loaded
        if dst.buffer.space == "fragment" or dst.buffer.dtype != src.buffer.dtype:
            declare, converted = holder(dst, "out")
            body += declare + _convert(converted, loaded, width)
        if dst.buffer.space != "fragment":
            body += _move(site, converted, dst.buffer, dst.element(indices), width, loads=False)
        return body

    each = (1, add) if copy.atomic else (width, run)
    body = for_each_run(site, layout, *each, in_registers=bool(fragments))
    return body if dst.buffer.space == "fragment" else when(is_first_copy(site, layout), body)


def _by_each_thread(site: Site, src: Region, dst: Region) -> Body:
    def element(_: Expr, indices: list[Expr]) -> Body:
        value = scalar.cast(src.buffer.load(*src.element(indices)), dst.buffer.dtype)
        return Scalars(site).statement(Store(dst.buffer, tuple(dst.element(indices)), value))

    return for_each_run(site, one_thread_each(src.shape), 1, element, in_registers=True)


def _convert(dst: _Registers, src: _Registers, width: int) -> Body:
    (to, to_start), (source, start) = dst, src

    def value(index: Expr, dtype: str) -> Expr:
        return scalar.cast(source.load(start + index), dtype)

    def pair(i: Expr) -> Body:
        return (
            do(
                "round_pair",
                to.address(to_start + 2 * i),
                value(2 * i, "float32"),
                value(2 * i + 1, "float32"),
            ),
        )

    if to.dtype in HALF_FLOATS and to.dtype != source.dtype and width % 2 == 0:
        return repeat(width // 2, pair)
    return repeat(width, lambda i: [assign(to, value(i, to.dtype), to_start + i)])


def _move(
    site: Site, held: _Registers, buffer: Buffer, indices: Sequence[Expr], width: int, loads: bool
) -> Body:
    """One wide access, or where the run crosses a tensor's edge, one for each element."""
    values, start = held

    def element(i: Expr) -> Body:
        at = [*indices[:-1], indices[-1] + i]
        if loads:
            return (assign(values, site.read(buffer, at), start + i),)
        return when(
            site.inside(buffer, at),
            [assign(site.flat(buffer), values.load(start + i), site.offset(buffer, at))],
        )

    if width == 1:
        return element(scalar.const(0))
    addresses = [values.address(start), site.flat(buffer).address(site.offset(buffer, indices))]
    whole = do(f"copy_vector<{width * buffer.element_bytes}>", *addresses[:: 1 if loads else -1])
    return when(site.inside(buffer, indices, width), [whole], repeat(width, element))


def lower_cp_async(site: Site, copy: Copy) -> Body:
    src, dst = (
        replace(r, origin=tuple(map(Scalars(site).value, r.origin))) for r in (copy.src, copy.dst)
    )
    tensor, width = src.buffer, ALIGNMENT // src.buffer.element_bytes
    runs = coalesced((*src.shape[:-1], src.shape[-1] // width), site.threads, 1)

    def run(_: Expr, indices: list[Expr]) -> Body:
        indices = [*indices[:-1], indices[-1] * width]
        at = src.element(indices)
        inside, offset = site.inside(tensor, at), site.offset(tensor, at)
        size = site.bounds.simplify(
            tirx.min(tensor.shape[-1] - at[-1], width) * tensor.element_bytes
        )
        if scalar.as_int(inside) != 1:
            size = tirx.Select(inside, size, scalar.const(0))
            offset = tirx.Select(inside, offset, scalar.const(0, scalar.dtype_of(offset)))
        target = site.flat(dst.buffer).address(site.offset(dst.buffer, dst.element(indices)))
        return (do("cp_async", target, site.flat(tensor).address(offset), size),)

    return when(is_first_copy(site, runs), for_each_run(site, runs, 1, run, in_registers=False))
