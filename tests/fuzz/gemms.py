"""Random gemms, on new operands or on tiles that other statements made."""

import math

from fuzz.draft import LARGEST_TILE, LIMITS
from fuzz.tile_statements import WIDE, convert, load, subtract

_SUMS = {"int8": "int32", "float64": "float64"}
_OPERAND_BOUND = 40


def _operand(d, shape, dtype, spaces, tile=None):
    """The text of a gemm's operand, and its bound."""
    limit = min(LIMITS[dtype], _OPERAND_BOUND)

    def covers(tile):
        fits = len(tile.shape) == 2 and tile.shape[0] >= shape[0] and tile.shape[1] >= shape[1]
        return fits and tile.bound <= limit and (tile.dtype == dtype or tile.shape == shape)

    if not (tile and covers(tile)):
        tile = d.existing(covers) if d.chance(0.4 if d.loops else 0.7) else None
    if tile is None and d.chance(0.08):
        tile = load(d, (2, *shape), dtype, "shared")
        d.tiles.remove(tile)
        return f"{tile.name}[{d.uniform()} % 2, :, :]", tile.bound
    if tile is None:
        rows, columns = shape
        larger = [(rows, 2 * columns), (rows + d.pick(3, 8, 16), columns), (rows, columns + 8)]
        tile = load(d, d.pick(*[shape] * 6, *larger), dtype, d.pick(*spaces))
    elif tile.dtype != dtype:
        tile = convert(d, tile, dtype, d.pick(*spaces))
    tile.unread = False
    return d.part(tile, shape), tile.bound


def gemm(d, left=None):
    """With `left`, that is its first operand, if the types allow."""

    def suits(tile):
        is_sum = tile.space == "fragment" and len(tile.shape) == 2 and tile.dtype in WIDE
        return is_sum and not (left and (tile is left or tile.shape[0] != left.shape[0]))

    acc = d.existing(suits) if d.chance(0.7 if d.loops else 0.4) else None
    (m, n), k = acc.shape if acc else d.matrix(), d.size()
    k = k if max(m, n) * k <= LARGEST_TILE else min(d.sizes)
    m, k = left.shape if left else (m, k)
    if max(m, k) * n > LARGEST_TILE:
        acc, n = None, min(d.sizes)
    if acc and n % 32 == 0 and d.chance(0.1):
        n //= 2
    types = ["float32", "float64"][: 1 + d.chance(0.3)]
    if m % 16 == n % 8 == 0:
        types += ["tf32"] * (k % 8 == 0) + ["float16", "bfloat16"] * 4 * (k % 16 == 0)
        types += [name for name in ("int8", "float8_e4m3fn") if name in d.types and k % 32 == 0]
    kind = d.pick(*types)
    dtype, result = kind.replace("tf32", "float32"), _SUMS.get(kind, "float32")
    flip_a, flip_b = not left and d.chance(0.25), d.chance(0.5)
    spaces = ["shared", "fragment"] if left or d.chance(0.6) else ["shared"]
    a, a_bound = _operand(d, (k, m) if flip_a else (m, k), dtype, spaces, left)
    b, b_bound = _operand(d, (n, k) if flip_b else (k, n), dtype, ["shared"] * 7 + ["fragment"])
    options = ["transpose_A=True"] * flip_a + ["transpose_B=True"] * flip_b
    options += ["tf32=True"] * (kind == "tf32")
    if d.chance(0.25):
        options.append(f"policy=T.GemmWarpPolicy.{d.pick('FullRow', 'FullCol')}")
    if acc and acc.dtype == result:
        options += [f"clear_accum={d.uniform()} == 1"] * d.chance(0.2)
    else:
        narrow = result == "float32" and a_bound * b_bound < 10 and d.chance(0.15)
        acc = d.allocate((m, n), "float16" if narrow else result, "fragment")
        if d.chance(0.5):
            options.append("clear_accum=True")
        else:
            d.line(f"T.clear({acc.name})")
    d.line(f"T.gemm({', '.join([a, b, d.part(acc, (m, n)), *options])})")
    return d.wrote(acc, acc.bound + a_bound * b_bound * math.isqrt(4 * k))


def two_gemms(d):
    """As attention does."""
    scores = gemm(d)
    rows = d.allocate(scores.shape[:1], "float32", "fragment")
    d.line(f"T.reduce_max({scores.name}, {rows.name}, dim=1)")
    subtract(d, scores, d.wrote(rows, scores.bound), 1)
    scores.bound = 3
    gemm(d, scores)
