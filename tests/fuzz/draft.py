"""A random program while it is being written: its text, its tensors and the tiles in scope."""

import contextlib
import math
import random
from dataclasses import dataclass

# The largest magnitude that the generator lets each type hold.
LIMITS = {
    "float32": 200_000,
    "int32": 200_000,
    "int64": 200_000,
    "float64": 200_000,
    "float16": 2000,
    "bfloat16": 2000,
    "int16": 2000,
    "int8": 100,
    "float8_e4m3fn": 8,
}
INPUT_BOUND = 3
_COMMON_TYPES = ("float32", "float32", "float16", "float16", "bfloat16", "int32")
_GRIDS = ((1, 1), (2, 1), (1, 3), (2, 2), (2, 2), (5, 1), (4, 2), (3, 3))
_THREADS = (128, 128, 128, 128, 256, 256, 64, 32, 96, 160, 192, 384, 48, 100)
_EVEN_SIZES = (16, 32, 32, 48, 64, 64, 64)
_ODD_SIZES = (2, 3, 5, 7, 8, 10, 12, 17, 24, 33, 40, 50, 65)
LARGEST_TILE = 8192
_PASS_CONFIGS = ("tl.disable_warp_specialized", "tl.disable_tma_lower", "tl.disable_wgmma")


@dataclass(eq=False)
class Tile:
    name: str
    shape: tuple
    dtype: str
    space: str
    bound: int = 0  # Roughly its largest magnitude; the reference has the last word.
    unread: bool = False


class Draft:
    def __init__(self, seed, fp8):
        self.random = random.Random(seed)
        self.types = [*_COMMON_TYPES * 2, *(name for name in LIMITS if fp8 or "float8" not in name)]
        self._grid, self.threads = self.pick(*_GRIDS), self.pick(*_THREADS)
        self.tiles_in_grid = math.prod(self._grid)
        self.sizes = self.pick(
            [self.pick(*_EVEN_SIZES) for _ in range(3)],
            [self.pick(64, 64, 128), 64, self.pick(16, 32)],
            [self.pick(*_EVEN_SIZES), self.pick(*_EVEN_SIZES), self.pick(*_ODD_SIZES)],
            [self.pick(*_ODD_SIZES) for _ in range(3)],
            [self.pick(64, 80, 96, 128, 192), self.pick(8, 16, 24, 32), self.pick(16, 32, 64)],
            [self.pick(*_EVEN_SIZES), self.pick(*_ODD_SIZES), 1],
            [self.pick(130, 256, 300), self.pick(2, 4, 6, 16), self.pick(3, 8, 16)],
        )
        self.tiles = []  # Those that are surely written, here.
        self.uniforms = ["bx", "x", "y", "n3"]  # Small run-time integers, the same in every thread.
        self.loops, self.variables = [], []
        self._parameters, self._dynamic, self._allocations = ["n3: T.int32"], {}, []
        self._annotates = self.chance(0.2)
        self._lines, self._depth, self._names = [], 2, 0

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    def size(self):
        return self.pick(*self.sizes)

    def shape(self):
        if self.chance(0.06):
            return (self.pick(2, 3), min(self.sizes), self.size())
        return self.matrix()[: self.pick(1, 2, 2, 2)]

    def matrix(self):
        rows, columns = self.size(), self.size()
        return rows, columns if rows * columns <= LARGEST_TILE else min(self.sizes)

    def dtype(self, bound=INPUT_BOUND):
        return self.pick(*[name for name in self.types if LIMITS[name] >= bound] or ["float32"])

    def uniform(self):
        """It favours the innermost loop's index."""
        return self.pick(*self.uniforms, *self.loops[-1:] * 3, *self.variables * 2)

    def line(self, text):
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, heading):
        self.line(f"{heading}:")
        outer = [list(each) for each in (self.tiles, self.uniforms, self.loops, self.variables)]
        self._depth += 1
        yield
        self._depth -= 1
        self.tiles, self.uniforms, self.loops, self.variables = outer

    def tensor(self, shape, dtype):
        name, sizes = self.name("X"), [str(size) for size in shape]
        if self.chance(0.15):
            axis = self.pick(0, 0, -1)
            sizes[axis] = f"m{shape[axis]}"
            self._dynamic[sizes[axis]] = None
        elif len(shape) == 2 and self.chance(0.12):
            strides = self.pick((shape[1] + 8, 1), (shape[1] + 1, 1), (1, shape[0]))
            self._parameters.append(f'{name}: T.StridedTensor({shape}, {strides}, "{dtype}")')
            return name
        self._parameters.append(f'{name}: T.Tensor(({", ".join(sizes)},), "{dtype}")')
        return name

    def pad(self, tensor):
        self._allocations.append(f"T.annotate_safe_value({{{tensor}: 2}})")

    def allocate(self, shape, dtype, space=None):
        space = space or self.pick("shared", "fragment", "fragment")
        tile = Tile(self.name(space[0]), tuple(shape), dtype, space)
        text = f'{tile.name} = T.alloc_{space}({tile.shape}, "{dtype}")'
        write = self.line if self.chance(0.2) else self._allocations.append
        write(text)
        if self._annotates and space != "reducer" and write != self.line and self.chance(0.3):
            layout = self.spread(shape) if space == "fragment" else self._order(shape)
            write(f"T.annotate_layout({{{tile.name}: {layout}}})")
        return tile

    def spread(self, shape):
        """A T.Fragment that uses most of the threads."""
        names, terms, stride = "ijl"[: len(shape)], [], 1
        for name, size in self.random.sample(list(zip(names, shape, strict=True)), len(shape)):
            count = max(n for n in range(1, self.threads // stride + 1) if size % n == 0)
            terms.append(f"{name} {self.pick(f'% {count}', f'// {size // count}')} * {stride}")
            stride *= count
        thread = f"lambda {', '.join(names)}: {' + '.join(terms)}"
        return f"T.Fragment({tuple(shape)}, forward_thread_fn={thread})"

    def _order(self, shape):
        names = "ijl"[: len(shape)]
        padded = f"{', '.join(names[:-1])}{', ' * (len(shape) > 1)}{names[-1]} + {names[-1]} // 8"
        place = self.pick(", ".join(reversed(names)), padded)
        return f"T.Layout({tuple(shape)}, lambda {', '.join(names)}: ({place},))"

    def wrote(self, tile, bound):
        tile.bound, tile.unread = max(tile.bound, bound), True
        if tile not in self.tiles:
            self.tiles.append(tile)
        return tile

    def existing(self, accepts=lambda tile: True):
        """It favours the newest, so that statements form chains."""
        found = [tile for tile in self.tiles if accepts(tile)]
        return self.pick(*found, *found[-2:]) if found else None

    def part(self, tile, extents):
        """A slice of `tile` with these extents. Its place may be known only at run time."""
        if tuple(extents) == tile.shape:
            return tile.name
        spans = []
        for size, extent in zip(tile.shape, extents, strict=True):
            start = self.between(0, size - extent)
            start = self.pick(0, size - extent, start, start // 8 * 8)
            if extent == size:
                spans.append(":")
            elif size >= 2 * extent and self.chance(0.4):
                step = self.pick(extent, extent, 8, 1)
                start = f"{self.uniform()} % {(size - extent) // step + 1} * {step}"
                spans.append(f"{start} : {start} + {extent}")
            else:
                spans.append(f"{start}:{start + extent}")
        return f"{tile.name}[{', '.join(spans)}]"

    @property
    def elements(self):
        return sum(math.prod(tile.shape) for tile in self.tiles)

    def source(self):
        across, down = self._grid
        return "\n".join(
            [
                "import torch_tilescale.language as T\n",
                f"PASS_CONFIGS = { {name: True for name in _PASS_CONFIGS if self.chance(0.07)} }",
                f"SCHEDULE = {self.pick(0, self.between(1, 999))}  # Its place in the ranking.",
                *(f'{name} = T.dynamic("{name}")' for name in self._dynamic),
                "@T.prim_func",
                "def kernel(",
                *(f"    {parameter}," for parameter in self._parameters),
                "):",
                f"    with T.Kernel({across}, {down}, threads={self.threads}) as (x, y):",
                f"        bx = x + {across} * y",
                *(f"        {allocation}" for allocation in self._allocations),
                *self._lines,
                "",
            ]
        )
