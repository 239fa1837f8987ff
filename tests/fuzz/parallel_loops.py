"""Random `T.Parallel` loops, in which no iteration reads what another writes."""

import contextlib

from fuzz.draft import INPUT_BOUND, LIMITS, Tile
from fuzz.tile_statements import load


class _Body:
    """`indices` has the extent of each of the loop's indices. `target` is the tile that it writes."""

    def __init__(self, d, indices, target, work):
        self.d, self.indices, self.target, self.work = d, indices, target, work

    def index(self, size, taken):
        d = self.d
        same = [name for name, extent in self.indices.items() if extent == size]
        if (free := [name for name in same if name not in taken]) and d.chance(0.8):
            return d.pick(free[0], free[0], *free)
        name, extent = d.pick(*self.indices.items())
        forms = [str(d.between(0, size - 1)), f"{d.uniform()} % {size}", f"{name} % {size}"]
        forms.append(f"({name} + {d.pick(1, d.uniform(), *self.indices)}) % {size}")
        if extent <= size:
            forms += [name, f"{name} + {size - extent}", f"{size - 1} - {name}", f"{name} // 2"]
        else:
            forms += [f"{name} // {-(-extent // size)}"] * 3
        if 2 * extent <= size:
            forms += [f"2 * {name} + 1", f"2 * {name}"]
        if table := d.existing(lambda tile: tile.shape == (extent,) and tile is not self.target):
            forms.append(f'T.cast({table.name}[{name}], "int32") % {size}')
        return d.pick(*forms)

    def operand(self):
        """Its text and its bound."""
        d = self.d
        tile = d.existing(lambda tile: tile is not self.target)
        if tile is None or d.chance(0.15):
            names = d.random.sample(list(self.indices), d.between(1, len(self.indices)))
            names = sorted(names) if d.chance(0.7) else names
            sizes = [self.indices[name] * 2 + d.pick(0, 0, -1) for name in names]
            starts = [d.pick("", "", "1 + ", "-1 + ", f"bx * {self.indices[n]} + ") for n in names]
            key = ", ".join(map(str.__add__, starts, names))
            dtype = d.dtype()
            return self.converted(f"{d.tensor(tuple(sizes), dtype)}[{key}]", dtype), INPUT_BOUND
        if d.chance(0.1):
            return self.converted(d.pick(d.uniform(), *self.indices), "int32"), 128
        tile.unread &= d.chance(0.5)
        key = []
        for size in tile.shape:
            key.append(self.index(size, key))
        return self.converted(f"{tile.name}[{', '.join(key)}]", tile.dtype), tile.bound

    def converted(self, text, dtype):
        return text if dtype == self.work else f'T.cast({text}, "{self.work}")'

    def test(self):
        d, (name, extent) = self.d, self.d.pick(*self.indices.items())
        if d.chance(0.25):
            return f"{self.operand()[0]} > 0"
        return d.pick(
            f"{name} < {d.between(1, extent)}",
            f"{name} % 3 != 1",
            f"{name} + {d.uniform()} * {extent // 2} >= {d.pick(extent, *self.indices)}",
            f"{d.uniform()} != 1",
        )

    def value(self, own=None):
        """An expression that fits the target, and its bound. `own` is the element's old value."""
        d = self.d
        terms = [self.operand() for _ in range(d.pick(1, 1, 2, 2, 3))]
        if own and d.chance(0.7):
            terms.append((self.converted(own, self.target.dtype), self.target.bound))
        if d.chance(0.12):
            terms.append(self.inner_sum())
        text, bound = terms.pop()
        for other, its in terms:
            form = d.pick("({} + {})", "({} - {})", "T.max({}, {})", "({} * {})", None)
            if form is None:
                form = f"T.if_then_else({self.test()}, {{}}, {{}})"
            elif "*" in form and bound * its > 20_000:
                form = "T.min({}, {})"
            text, bound = form.format(text, other), bound * its if "*" in form else bound + its
        if d.chance(0.1):
            name = d.name("t")
            d.line(f"{name} = {text}")
            text, bound = f"T.max({name}, -{name})", bound
        if bound > LIMITS[self.target.dtype] or d.chance(0.7 if bound > 40 else 0.1):
            return f'T.cast({text}, "int32") % 7 - 3', 3
        return text, bound

    def inner_sum(self):
        d, total, step = self.d, self.d.name("v"), self.d.name("q")
        d.line(f'{total} = T.alloc_var("{self.work}", 0)')
        count = d.pick(2, 3, min(*d.sizes, 8))
        with d.block(f"for {step} in T.{d.pick('serial', 'unroll')}({count})"):
            d.uniforms = [step]
            d.loops, d.variables = [], []
            text, bound = self.operand()
            d.line(f"{total} = {total} + {text}")
        return total, bound * count


@contextlib.contextmanager
def _loop(d, extents, target, limit=None):
    indices = dict(zip("ijl", extents, strict=False))
    order = list(indices) if d.chance(0.8) else d.random.sample(list(indices), len(indices))
    sizes = [limit if limit and name == "i" else str(indices[name]) for name in order]
    hint = f", coalesced_width={d.pick(2, 4, 8)}" * d.chance(0.12)
    if not limit and d.chance(0.03):
        hint = f", loop_layout={d.spread([indices[name] for name in order])}"
    with d.block(f"for {', '.join(order)} in T.Parallel({', '.join(sizes)}{hint})"):
        yield _Body(d, indices, target, d.pick("float32", "int32"))


def new_tile(d):
    like = d.existing() or load(d)
    shape = d.pick(like.shape, like.shape, like.shape[::-1], d.shape())
    tile = d.allocate(shape, d.dtype())
    with _loop(d, shape, tile) as body:
        text, bound = body.value()
        d.line(f"{tile.name}[{', '.join(body.indices)}] = {text}")
    d.wrote(tile, bound)


def update(d):
    """Writes some or all of a tile's elements, under guards."""
    tile = d.existing() or load(d)
    extents, key = [], []
    for name, size in zip("ijl", tile.shape, strict=False):
        half = size // 2
        partial = [(half, f"2 * {name} + 1"), (half, f"{name} + {half}"), (size - 1, name)]
        forms = (
            [*partial, (size, f"{size - 1} - {name}")] if half and d.chance(0.2) else [(size, name)]
        )
        extent, index = d.pick(*forms)
        extents.append(extent)
        key.append(index)
    own = f"{tile.name}[{', '.join(key)}]"
    limit = f"T.min({d.uniform()} * 5, {extents[0]})" if d.chance(0.08) else None
    with _loop(d, extents, tile, limit) as body:
        if d.chance(0.12):
            with d.block(f"if {body.test()}"):
                d.line("continue")
        values = [body.value(own) for _ in range(d.pick(1, 1, 1, 2))]
        if len(values) == 1 and d.chance(0.7):
            d.line(f"{own} = {values[0][0]}")
        else:
            for heading, (text, _) in zip((f"if {body.test()}", "else"), values, strict=False):
                with d.block(heading):
                    d.line(f"{own} = {text}")
    d.wrote(tile, max(bound for _, bound in values))


def shift(d):
    """Only the guard keeps the index inside the tile."""
    src = d.existing() or load(d)
    tile, axis = load(d, src.shape, d.dtype(src.bound)), d.between(0, len(src.shape) - 1)
    names, size = list("ijl"[: len(src.shape)]), src.shape[axis]
    by = d.pick(min(1, size - 1), size // 2, d.uniform())
    moved = [f"{name} {d.pick('+', '-')} {by}" if name == "ijl"[axis] else name for name in names]
    to, origin = d.pick((names, moved), (moved, names))
    with d.block(f"for {', '.join(names)} in T.Parallel({', '.join(map(str, src.shape))})"):
        with d.block(f"if T.min({moved[axis]}, {size - 1} - ({moved[axis]})) >= 0"):
            d.line(f"{tile.name}[{', '.join(to)}] = {src.name}[{', '.join(origin)}]")
    d.wrote(tile, src.bound)


def mask(d):
    """As attention does, before or after a product."""
    tile = d.existing(lambda tile: len(tile.shape) == 2) or load(d, d.matrix())
    rows, columns = tile.shape
    test = f"{d.uniform()} * {rows} + i {d.pick('>=', '<', '>')} {d.uniform()} * {columns} + j"
    arms = d.pick(f"{tile.name}[i, j], -2", f"1, {tile.name}[i, j]", "0, -3")
    with d.block(f"for i, j in T.Parallel({rows}, {columns})"):
        d.line(f"{tile.name}[i, j] = T.if_then_else({test}, {arms})")
    d.wrote(tile, 3)


def by_threads(d):
    """Each of the first threads sets one element, from another tile's."""
    tile, thread = d.existing() or load(d), d.name("thread")
    axis = d.between(0, len(tile.shape) - 1)
    count = min(tile.shape[axis], d.threads)
    key = [thread if dim == axis else f"{d.uniform()} % {n}" for dim, n in enumerate(tile.shape)]
    d.line(f"{thread} = T.get_thread_binding()")
    with d.block(f"if {thread} < {count}"):
        value, _ = _Body(d, {thread: count}, tile, "int32").operand()
        d.line(f"{tile.name}[{', '.join(key)}] = {value} % 7 - 3")
    d.wrote(tile, 3)


def to_tensor(d):
    like = d.existing() or load(d)
    out = Tile("", like.shape, d.dtype(), "global")
    with _loop(d, like.shape, out) as body:
        names = list(body.indices) if d.chance(0.7) else list(body.indices)[::-1]
        sizes = [body.indices[name] + d.pick(0, 0, -1, 4) for name in names]
        tensor = d.tensor((d.tiles_in_grid, *sizes), out.dtype)
        d.line(f"{tensor}[bx, {', '.join(names)}] = {body.value()[0]}")


def gather_sums(d):
    """Many iterations add to each element, by atomics or through a reducer."""
    like = d.existing(lambda tile: len(tile.shape) > 1) or load(d, d.matrix())
    axis = d.between(0, len(like.shape) - 1)
    size, name, atomic = like.shape[axis], "ijl"[axis], d.chance(0.5)
    sums = d.allocate((size,), d.pick("float32", "int32"), "shared" if atomic else "reducer")
    d.line(f"T.{'clear' if atomic else 'reducer_init'}({sums.name})")
    with _loop(d, like.shape, sums) as body:
        text = f'T.cast(T.cast({body.value()[0]}, "int32") % 5, "{sums.dtype}")'
        if atomic:
            d.line(f"T.atomic_add({sums.name}[{body.index(size, [])}], {text})")
        else:
            d.line(f"T.reducer_update({sums.name}[{name}], {text})")
    if not atomic:
        reducer, sums = sums, d.allocate(sums.shape, sums.dtype, "fragment")
        d.line(f"T.finalize_reducer({reducer.name}, {sums.name})")
    d.wrote(sums, 20_000)
