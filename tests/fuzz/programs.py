"""A tile program for each seed: statements in loops and branches, with every result stored."""

import itertools

from fuzz import gemms, parallel_loops, tile_statements
from fuzz.draft import Draft
from fuzz.reference import UndefinedResult, evaluate

_DEEPEST = 2
_MOST_ELEMENTS = 24_000  # With more in scope, a program would only be refused for its size.


def _test(d):
    if d.chance(0.4):
        return f"{tile_statements.element(d)} > 0"
    return f"{d.uniform()} {d.pick('== 1', '!= 1', '% 2 == 0', '> 1', '< 2', '>= bx')}"


def _body(d, depth, count, jumps=False):
    outer = list(d.tiles)
    jump_at = d.between(0, count) if jumps and d.chance(0.4) else None
    for place in range(count + 1):
        if place == jump_at:
            with d.block(f"if {_test(d)}"):
                if d.chance(0.2):
                    _body(d, _DEEPEST, 1)
                d.line(d.pick("break", "continue"))
        if place < count:
            _statement(d, depth)
    for tile in [tile for tile in d.tiles if tile not in outer]:
        if tile.unread or d.chance(0.2):
            tile_statements.store(d, tile)


def _loop(d, depth):
    index, count = d.name("k"), d.pick(2, 3, 4, 7, "n3", "bx", "n3 + bx", "bx + 1")
    count = f"{tile_statements.element(d)} % 5" if d.chance(0.1) else count
    stages = d.pick("", *(f", num_stages={stages}" for stages in (0, 1, 2, 2, 3, 4)))
    pipelined = f"for {index} in T.Pipelined({d.pick('', '', '1, ')}{count}{stages})"
    heading = d.pick(
        *[pipelined] * 6,
        f"for {index} in T.serial({count})",
        f"for {index} in T.serial({count}, 0, -{d.pick(1, 2)})",
        f"for {index} in T.unroll(2)",
        f"while {index} < {count}",
        f"for {index} in T.serial(1, {count}, 2)",
    )
    if heading is pipelined and d.chance(0.6):
        sums = d.wrote(d.allocate(d.matrix(), "float32", "fragment"), 0)
        d.line(f"T.clear({sums.name})")
    if heading.startswith("while"):
        d.line(f'{index} = T.alloc_var("int32", 0)')
    with d.block(heading):
        if heading.startswith("while"):
            d.line(f"{index} = {index} + 1")
        d.uniforms.append(index)
        d.loops.append(index)
        if heading is pipelined:
            d.pick(*[gemms.gemm] * 3, gemms.two_gemms, _staged, _staged)(d)
        _body(d, depth + 1, d.between(heading is not pipelined, 2), jumps=True)


def _staged(d):
    tile_statements.load(d, d.shape(), space="shared")
    d.pick(parallel_loops.update, parallel_loops.new_tile, tile_statements.reduce)(d)


def _branch(d, depth):
    for heading in (f"if {_test(d)}", "else")[: d.pick(1, 1, 2)]:
        with d.block(heading):
            _body(d, depth + 1, d.between(1, 2))


def _set_element(d):
    tile = d.existing() or tile_statements.load(d)
    key = ", ".join(f"{d.pick(d.uniform(), size - 1)} % {size}" for size in tile.shape)
    d.line(f"{tile.name}[{key}] = {d.between(-3, 3)}")
    d.wrote(tile, 3)


def _assign(d):
    """A variable lasts round a loop and out of a branch, and a plain name keeps its value."""
    value = f"({d.uniform()} + {d.pick(1, 2, tile_statements.element(d))}) % 4"
    if d.variables and d.chance(0.8):
        d.line(f"{d.pick(*d.variables)} = {value}")
    elif d.chance(0.6):
        d.variables.append(d.name("w"))
        d.line(f'{d.variables[-1]} = T.alloc_var("int32", {value})')
    else:
        d.uniforms.append(d.name("u"))
        d.line(f"{d.uniforms[-1]} = {value}")


_WEIGHTS = {
    tile_statements.load: 2,
    tile_statements.store: 1,
    tile_statements.copy: 5,
    tile_statements.fill: 1.5,
    tile_statements.view: 2,
    parallel_loops.by_threads: 0.7,
    gemms.gemm: 5,
    tile_statements.reduce: 4,
    tile_statements.scan: 2,
    parallel_loops.new_tile: 4,
    parallel_loops.update: 5,
    parallel_loops.to_tensor: 1,
    parallel_loops.gather_sums: 1,
    parallel_loops.mask: 1.5,
    parallel_loops.shift: 1,
    gemms.two_gemms: 1,
    tile_statements.overwrite: 1,
    _set_element: 1,
}


def _statement(d, depth):
    if d.chance(0.3 if d.variables else 0.1):
        _assign(d)
    if d.elements > _MOST_ELEMENTS:
        d.pick(parallel_loops.update, tile_statements.reduce, tile_statements.fill)(d)
    elif depth < _DEEPEST and d.chance(0.15 if depth else 0.3):
        d.pick(_loop, _loop, _loop, _branch)(d, depth)
    else:
        d.random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0](d)


def generate(seed, fp8):
    """The source of a module that defines `kernel`, whose result is exact and defined."""
    for attempt in itertools.count():
        d = Draft(f"{seed}.{attempt}", fp8)
        if d.chance(0.5):
            tile_statements.load(d, d.matrix(), "float32", "fragment")
        _body(d, 0, d.between(3, 6))
        try:
            evaluate(source := d.source())
        except UndefinedResult:
            continue
        return source
