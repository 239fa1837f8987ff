"""Random copies, fills, views, reductions and scans."""

import itertools
from dataclasses import replace

from fuzz.draft import INPUT_BOUND, LIMITS

WIDE = ("float32", "int32")


def load(d, shape=None, dtype=None, space=None):
    """From a new tensor, at a place that may cross its edges."""
    old = None if shape else d.existing()
    tile = (
        old if old and d.chance(0.3) else d.allocate(shape or d.shape(), dtype or d.dtype(), space)
    )
    tidy, sizes, starts = d.chance(0.6), [], []
    for extent in tile.shape:
        sizes.append(extent * d.pick(1, 2, 3) + (d.pick(0, 0, -8, 8) if tidy else d.between(-3, 3)))
        offset = "" if tidy else d.pick("", "", " + 1", " - 2", " + 8")
        looks_up = d.chance(0.4 if tile is old else 0.05)
        step = element(d) if looks_up else d.uniform().replace("n3", "bx")
        starts.append(d.pick("0", *[f"{step} * {extent}"] * 2) + offset)
    sizes = [max(size, 2) for size in sizes]
    if d.chance(0.2):
        starts = [f"{at} : {at} + {n}" for at, n in zip(starts, tile.shape, strict=True)]
    if d.chance(0.2):
        sizes, starts = [4, *sizes], [d.uniform(), *starts]
    tensor = d.tensor(tuple(sizes), tile.dtype if d.chance(0.85) else d.dtype())
    if d.chance(0.05):
        d.pad(tensor)
    hint = ", disable_tma=True" * d.chance(0.1)
    d.line(f"T.copy({tensor}[{', '.join(starts)}], {tile.name}{hint})")
    return d.wrote(tile, INPUT_BOUND)


def store(d, tile=None):
    """To a new tensor, in which each tile of the grid has its own part. It may be read back."""
    tile = tile or d.existing() or load(d)
    dtype = tile.dtype if d.chance(0.7) else d.dtype(tile.bound)
    first, *rest = tile.shape
    rest = [max(size + d.pick(0, 0, 0, 8, -1, 3, -8), 2) for size in rest]
    starts = [d.pick("0", "0", "0", "0", "8", "1", "-1") for _ in rest]
    if d.chance(0.5):
        sizes, starts = [d.tiles_in_grid, first, *rest], ["bx", "0", *starts]
    else:
        sizes, starts = (
            [max(d.tiles_in_grid * first - d.pick(0, 1), 1), *rest],
            [f"bx * {first}", *starts],
        )
    if d.loops and d.chance(0.6):
        sizes, starts = [4, *sizes], [d.loops[-1], *starts]
    place = f"{d.tensor(tuple(sizes), dtype)}[{', '.join(starts)}]"
    tile.unread = False
    if dtype in WIDE and d.chance(0.15):
        d.line(f"T.atomic_add({place.replace('bx', '0')}, {tile.name})")
        return
    if d.chance(0.06):
        other = d.existing(lambda t: t.shape == tile.shape and t.bound <= LIMITS[dtype]) or tile
        d.line(f"T.copy({other.name}, {place})")
    limited = (
        tile.space == "fragment" and len(tile.shape) == 2 and min(tile.shape) > 1 and d.chance(0.1)
    )
    d.line(f"T.copy({tile.name}, {place}{f', valid_rows={d.uniform()} * 5' * limited})")
    if d.chance(0.08):
        back = d.allocate(tile.shape, dtype)
        d.line(f"T.copy({place}, {back.name})")
        store(d, d.wrote(back, max(tile.bound, INPUT_BOUND)))


def element(d):
    """An int32 that every thread reads from the same place in a tile or a tensor."""
    if (tile := d.existing()) and d.chance(0.5):
        key = [d.pick(d.between(0, n - 1), f"{d.uniform()} % {n}") for n in tile.shape]
        return f'T.cast({tile.name}[{", ".join(map(str, key))}], "int32")'
    return f"{d.tensor((8,), 'int32')}[{d.uniform()}]"


def _smaller(d, shape):
    return tuple(d.pick(size, size, (size + 1) // 2, d.between(1, size)) for size in shape)


def convert(d, src, dtype, space=None):
    tile = d.allocate(src.shape, dtype, space)
    d.line(f"T.copy({src.name}, {tile.name})")
    src.unread = False
    return d.wrote(tile, src.bound)


def copy(d):
    src = d.existing() or load(d)
    dst = d.existing(lambda t: len(t.shape) == len(src.shape) and LIMITS[t.dtype] >= src.bound)
    sums = d.existing(lambda t: (t.space, t.shape) == ("shared", src.shape) and t.dtype in WIDE)
    if sums and sums is not src and d.chance(0.3):
        d.line(f"T.atomic_add({sums.name}, {src.name})")
        d.wrote(sums, sums.bound + src.bound)
    elif dst and d.chance(0.5):
        extents = tuple(map(min, src.shape, dst.shape))
        extents = _smaller(d, extents) if dst is src or d.chance(0.5) else extents
        d.line(f"T.copy({d.part(src, extents)}, {d.part(dst, extents)})")
        d.wrote(dst, src.bound)
    elif len(src.shape) > 1 and d.chance(0.3):
        axis = d.between(0, len(src.shape) - 1)
        key = [":"] * len(src.shape)
        key[axis] = d.pick(d.between(0, src.shape[axis] - 1), f"{d.uniform()} % {src.shape[axis]}")
        line = d.allocate(src.shape[:axis] + src.shape[axis + 1 :], d.dtype(src.bound))
        d.line(f"T.copy({src.name}[{', '.join(map(str, key))}], {line.name})")
        d.wrote(line, src.bound)
    else:
        convert(d, src, d.dtype(src.bound))


def fill(d):
    value = d.pick(0, 1, -2, f"{d.uniform()} % 4", f"{element(d)} % 4")
    if (tile := d.existing()) and d.chance(0.6):
        d.line(f"T.fill({d.part(tile, _smaller(d, tile.shape))}, {value})")
    else:
        tile = d.allocate(d.shape(), d.dtype())
        d.line(f"T.fill({tile.name}, {value})")
    d.wrote(tile, 3)


def overwrite(d):
    """All of a tile, through two slices."""
    tile = d.existing(lambda tile: len(tile.shape) == 2) if d.chance(0.5) else None
    tile = tile or d.allocate(d.matrix(), d.dtype())
    rows, columns = tile.shape
    tensor, cut = d.tensor((3 * rows, columns), tile.dtype), d.pick(rows // 2, 1)
    for first, stop in itertools.pairwise(sorted({0, cut, rows})):
        top = f"{d.uniform()} * 8"
        part = f"{tensor}[{top} : {top} + {stop - first}, :{columns}]"
        d.line(f"T.copy({part}, {tile.name}[{first}:{stop}, :])")
    d.wrote(tile, INPUT_BOUND)


def view(d):
    """It takes the tile's place until the block ends, so that no loop uses both."""
    src = d.existing(lambda tile: len(tile.shape) == 2) or load(d, d.matrix())
    rows, columns = src.shape
    halves = [(2, rows // 2, columns), (rows // 2, 2 * columns)] * (rows % 2 == 0)
    tile = replace(src, name=d.name("r"), shape=d.pick((columns, rows), *halves))
    d.line(f"{tile.name} = T.reshape({src.name}, {tile.shape})")
    d.tiles.remove(src)
    d.wrote(tile, src.bound)


def _wide_type(d, src):
    return "int32" if "int" in src.dtype and d.chance(0.8) else "float32"


def subtract(d, src, lines, axis):
    """As a softmax does."""
    extents = list(src.shape)
    extents[1 - axis] = lines.shape[0]
    with d.block(f"for i, j in T.Parallel{tuple(extents)}"):
        wide = f'T.cast({src.name}[i, j], "int32") - T.cast({lines.name}[{"ji"[axis]}], "int32")'
        d.line(f"{src.name}[i, j] = ({wide}) % 7 - 3")
    d.wrote(src, 3)


def reduce(d):
    src = d.existing(lambda tile: tile.bound < 5000) or load(d, d.shape())
    extents = _smaller(d, src.shape) if d.chance(0.2) else src.shape
    axis = d.between(0, len(extents) - 1)
    shape = extents[:axis] + extents[axis + 1 :] or (1,)
    op = d.pick("sum", "sum", "max", "min", "abssum", "absmax")
    out = d.existing(lambda t: t.shape == shape and t.dtype in WIDE) if d.chance(0.6) else None
    keeps = out is not None and d.chance(0.7) and (op != "absmax")
    same_type = "sum" not in op and d.chance(0.5)
    if out is None and d.chance(0.15):
        shape = (*extents[:axis], 1, *extents[axis + 1 :])
    out = out or d.allocate(shape, src.dtype if same_type else _wide_type(d, src))
    operands = f"{d.part(src, extents)}, {out.name}"
    d.line(f"T.reduce_{op}({operands}, dim={axis}{', clear=False' * keeps})")
    d.wrote(out, src.bound * (extents[axis] if "sum" in op else 1))
    if len(shape) == len(extents) - 1 == 1 and out.bound < 1000 and d.chance(0.3):
        subtract(d, src, out, axis)
    if shape == (1,) and not keeps:
        store(d, out)
        total = d.name("u")
        d.line(f'{total} = T.cast({out.name}[0], "int32") % 3')
        d.uniforms.append(total)
        d.tiles.remove(out)


def scan(d):
    src = d.existing(lambda tile: tile.bound < 2000) or load(d, d.shape())
    op, axis = d.pick("cumsum", "cumsum", "cummax"), d.between(0, len(src.shape) - 1)
    extents = _smaller(d, src.shape) if d.chance(0.2) else src.shape
    in_place = (op == "cummax" or (src.dtype in WIDE and not d.loops)) and d.chance(0.5)
    dst = src if in_place else d.allocate(extents, _wide_type(d, src))
    operands = d.part(src, extents) + ("" if in_place else f", {dst.name}")
    d.line(f"T.{op}({operands}, dim={axis}{', reverse=True' * d.chance(0.3)})")
    d.wrote(dst, src.bound * (extents[axis] if op == "cumsum" else 1))
