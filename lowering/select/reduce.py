"""Reductions of a fragment: each thread combines what it holds, then its warp's lanes do."""

import functools
import math
from collections.abc import Callable

from torch_tilescale.lowering.dtypes import HALF_FLOATS, is_float
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import assign, registers, repeat, value_of
from torch_tilescale.lowering.ir.nodes import Body, Declare, Reduce
from torch_tilescale.lowering.ir.scalar import Expr, tirx
from torch_tilescale.lowering.select.site import Site

_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {"sum": tirx.Add, "max": tirx.Max}
# One running value would make every instruction wait for the one before.
_CHAINS = 2


def lower_reduce(site: Site, reduce: Reduce) -> Body:
    src, dst, dim = reduce.src.buffer, reduce.dst.buffer, reduce.dim
    layout, combine = site.layouts[src.name], _COMBINE[reduce.operator]
    line = layout.project([dim])
    lines = layout.project([None if d == dim else d for d in range(len(layout.shape))])
    dtype = "float32" if dst.dtype in HALF_FLOATS else dst.dtype
    chains = min(_CHAINS, line.registers)
    partial = registers(f"{dst.name}.partial{chains}", chains, dtype)
    site.needs.buffers[partial.name] = partial
    lowest = -math.inf if is_float(dtype) else -(2**31)
    neutral = scalar.const(0 if reduce.operator == "sum" else lowest, dtype)

    def one_result(register: Expr) -> Body:
        def value(step: Expr) -> Expr:
            indices = lines.element(0, register)
            (indices[dim],) = line.element(0, step)
            held = site.flat(src).load(site.bounds.simplify(layout.register(indices)))
            (position,) = line.element(site.role.thread, step)
            exists = site.bounds.simplify(position < line.shape[0])
            held = scalar.cast(held, dtype)
            return held if scalar.as_int(exists) == 1 else tirx.Select(exists, held, neutral)

        def take(step: Expr) -> Body:
            chain = (step + chains) % chains
            return (assign(partial, combine(partial.load(chain), value(step + chains)), chain),)

        total = partial.load(0)
        masks = [
            d.stride << bit for d in line.lane_digits(0) for bit in range(d.extent.bit_length() - 1)
        ]
        before = scalar.cast(site.flat(dst).load(register), dtype)
        result = total if reduce.clear else combine(before, total)
        return (
            Declare(partial),
            *repeat(chains, lambda i: [assign(partial, value(i), i)], "chain", site.bounds),
            *(
                repeat(line.registers - chains, take, "step", site.bounds)
                if line.registers > chains
                else ()
            ),
            assign(partial, functools.reduce(combine, map(partial.load, range(chains)))),
            *(
                assign(partial, combine(total, value_of("shuffle_xor", total, m, dtype=dtype)))
                for m in masks
            ),
            assign(site.flat(dst), scalar.cast(result, dst.dtype), register),
        )

    return repeat(lines.registers, one_result, "part", site.bounds)
