"""Runs a tile program's own text in torch, with none of the compiler.

Every value is a float64 that holds a whole number, so each order of a sum gives the same result.
A `T.Parallel` runs once, on tensors of indices, and its guards become masks. So do tests of `thread`.
"""

import ast
import contextlib
import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

EXACT = 2**24  # float32 holds every whole number up to here.
TF32_EXACT = 2**11
FP8_SUMS_EXACT = 2**12  # Hopper adds fp8 products with fewer bits than float32 has.
_TILE_OPERATIONS = ("copy", "fill", "clear", "gemm", "reduce_", "cum", "atomic_add", "finalize_")


class UndefinedResult(Exception):
    """The program reads what it never wrote, or its result depends on the order of rounding."""


def _require(holds, problem):
    if not holds:
        raise UndefinedResult(problem)


def _number(value):
    return torch.as_tensor(value, dtype=torch.float64)


def _rounded(value, dtype):
    dtype = getattr(torch, dtype)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    fits = (value >= max(limits.min, -EXACT)) & (value <= min(limits.max, EXACT))
    _require(fits.all(), f"a value is unwritten, or too large for {dtype}")
    return value.to(dtype).double()


class _Buffer:
    outside = 0

    def __init__(self, language, data, dtype, on_chip):
        self.language, self.data, self.dtype, self.on_chip = language, data, dtype, on_chip

    def _places(self, indices, *others):
        """Indices that are safe to use, where they count, and the other values in that shape."""
        indices = indices if isinstance(indices, tuple) else (indices,)
        values = (*indices, *others, self.language.active)
        *spread, active = torch.broadcast_tensors(*map(torch.as_tensor, values))
        places, inside = [], active
        for index, size in zip(spread, self.data.shape, strict=False):
            inside = inside & (index >= 0) & (index < size)
            places.append(index.long().clamp(0, size - 1))
        _require(not self.on_chip or inside.equal(active), "an index is outside its tile")
        return places, inside, *spread[len(indices) :]

    def __getitem__(self, indices):
        places, inside = self._places(indices)
        value = torch.where(inside, self.data[tuple(places)], self.outside)
        _require(not value.isnan().any(), "an element is read before it is written")
        return value

    def __setitem__(self, indices, value):
        places, inside, value = self._places(indices, _number(value))
        self.data[tuple(place[inside] for place in places)] = _rounded(value[inside], self.dtype)

    def add(self, indices, value):
        places, inside, value, _ = self._places(indices, _number(value), self.language.iterations)
        self.data.index_put_([place[inside] for place in places], value[inside], accumulate=True)
        _require(self.data.abs().nan_to_num().max() < EXACT / 16, "a sum is too large")


@dataclass
class _Region:
    """A buffer, a slice or an origin, as a tile operation takes it."""

    buffer: _Buffer
    key: tuple

    @classmethod
    def of(cls, operand):
        if isinstance(operand, _Buffer):
            return cls(operand, (slice(None),) * operand.data.ndim)
        return operand

    @property
    def is_origin(self):
        return not any(isinstance(part, slice) for part in self.key)

    def indices(self, like=None):
        ranges = [
            torch.arange(int(part.start or 0), int(size if part.stop is None else part.stop))
            if isinstance(part, slice)
            else torch.tensor([int(part)])
            for part, size in zip(self.key, self.buffer.data.shape, strict=True)
        ]
        if self.is_origin and like:
            extents = like.indices()[0].shape
            extents = extents if len(extents) <= len(ranges) else [n for n in extents if n != 1]
            for axis, extent in enumerate(extents, len(ranges) - len(extents)):
                ranges[axis] = ranges[axis] + torch.arange(extent)
        return torch.meshgrid(*ranges, indexing="ij")

    def read(self, like=None):
        return self.buffer[self.indices(like)]

    def write(self, value, like=None):
        indices = self.indices(like)
        self.buffer[indices] = value.reshape(indices[0].shape)


def _reduction(prepare, reduce, combine):
    def run(self, src, out, dim=-1, clear=True):
        value, out = prepare(_Region.of(src).read()), _Region.of(out)
        _require(value.abs().sum(dim).max() < EXACT, "a sum is too large")
        value = reduce(value, dim).flatten()
        out.write(value if clear else combine(value, out.read().flatten()))

    return run


def _scan(running):
    def run(self, src, dst=None, dim=0, reverse=False):
        value, flips = _Region.of(src).read(), [dim] * reverse
        _require(value.abs().sum(dim).max() < EXACT, "a sum is too large")
        _Region.of(dst or src).write(running(value.flip(flips), dim).flip(flips))

    return run


class _Language:
    """Stands for `T`. A run-time size or a number parameter has its value in its name: `m37`."""

    GemmWarpPolicy = SimpleNamespace(Square=None, FullRow=None, FullCol=None)
    int32 = None

    def __init__(self):
        self.active = self.iterations = torch.tensor(True)

    prim_func = staticmethod(lambda function: function)
    dynamic = staticmethod(lambda name: int(name[1:]))
    Tensor = staticmethod(lambda shape, dtype: (shape, None, dtype))
    StridedTensor = staticmethod(lambda shape, strides, dtype: (shape, strides, dtype))
    Layout = Fragment = annotate_layout = staticmethod(lambda *args, **options: None)
    serial = unroll = staticmethod(lambda *bounds: range(*map(int, bounds)))
    Pipelined = staticmethod(lambda *bounds, num_stages=None: range(*map(int, bounds)))
    alloc_var = staticmethod(lambda dtype, init: _number(init))
    cast = staticmethod(lambda value, dtype: _rounded(_number(value), dtype))
    abs = staticmethod(lambda value: _number(value).abs())
    max = staticmethod(lambda a, b: torch.maximum(_number(a), _number(b)))
    min = staticmethod(lambda a, b: torch.minimum(_number(a), _number(b)))
    if_then_else = staticmethod(lambda test, a, b: torch.where(_number(test) > 0, _number(a), b))
    region = staticmethod(lambda buffer, key: _Region(buffer, key))
    Slice = slice

    reduce_sum = _reduction(torch.clone, torch.sum, torch.add)
    reduce_abssum = _reduction(torch.abs, torch.sum, torch.add)
    reduce_max = _reduction(torch.clone, torch.amax, torch.maximum)
    reduce_absmax = _reduction(torch.abs, torch.amax, torch.maximum)
    reduce_min = _reduction(torch.clone, torch.amin, torch.minimum)
    cumsum = _scan(torch.cumsum)
    cummax = _scan(lambda value, dim: value.cummax(dim).values)

    def Kernel(self, *grid, threads=128):
        self.get_thread_binding = lambda: torch.arange(threads)
        return itertools.product(*map(range, grid)) if len(grid) > 1 else range(*grid)

    def annotate_safe_value(self, values):
        for tensor, value in values.items():
            tensor.outside = value

    def alloc_shared(self, shape, dtype):
        return _Buffer(self, torch.full(shape, math.nan, dtype=torch.float64), dtype, True)

    alloc_fragment = alloc_reducer = alloc_shared

    def reshape(self, src, shape):
        return _Buffer(self, src.data.view(shape), src.dtype, src.on_chip)

    def Parallel(self, *extents, **hints):
        indices = torch.meshgrid(*(torch.arange(int(n)) for n in extents), indexing="ij")
        self.active = self.iterations = torch.ones_like(indices[0], dtype=torch.bool)
        yield indices if len(indices) > 1 else indices[0]
        self.active = self.iterations = torch.tensor(True)

    @contextlib.contextmanager
    def only(self, test, wanted):
        outer, self.active = self.active, self.active & (torch.as_tensor(test) == wanted)
        yield
        self.active = outer

    def skip(self, test):
        self.active = self.active & ~torch.as_tensor(test)

    def copy(self, src, dst, valid_rows=None, **hints):
        src, dst = _Region.of(src), _Region.of(dst)
        value = src.read(like=dst)
        if valid_rows is None:
            dst.write(value, like=src)
        else:
            with self.only(torch.arange(len(value))[:, None] < valid_rows, True):
                dst.write(value, like=src)

    def fill(self, dst, value=0):
        dst = _Region.of(dst)
        dst.buffer[dst.indices()] = value

    clear = reducer_init = fill
    finalize_reducer = copy

    def atomic_add(self, dst, value):
        dst, value = _Region.of(dst), _Region.of(value)
        if not isinstance(value, _Region):
            dst.buffer.add(dst.key, value)
        elif value.is_origin:
            dst.buffer.add(dst.key, value.buffer[value.key])
        else:
            indices = dst.indices(like=value)
            dst.buffer.add(indices, value.read().reshape(indices[0].shape))

    reducer_update = atomic_add

    def gemm(self, A, B, C, transpose_A=False, transpose_B=False, clear_accum=False, **hints):
        a, b, C = _Region.of(A).read(), _Region.of(B).read(), _Region.of(C)
        a, b = a.flatten(0, -2), b.flatten(0, -2)
        a, b = a.T if transpose_A else a, b.T if transpose_B else b
        start = _number(0) if clear_accum else C.read()
        _require(max(a.abs().max(), b.abs().max()) <= TF32_EXACT, "an operand is too large")
        most = FP8_SUMS_EXACT if "float8" in _Region.of(A).buffer.dtype else EXACT / 16
        _require((a.abs() @ b.abs() + start.abs()).max() < most, "a product is too large")
        C.write(start + a @ b)


def _call(name, *args):
    return ast.Call(ast.Attribute(ast.Name("T", ast.Load()), name, ast.Load()), list(args), [])


class _Vectorize(ast.NodeTransformer):
    in_parallel = False

    def visit_Import(self, node):
        return None

    def visit_With(self, node):
        (item,) = self.generic_visit(node).items
        return ast.For(item.optional_vars, item.context_expr, node.body, [])

    def visit_For(self, node):
        outer = self.in_parallel
        self.in_parallel = outer or ast.unparse(node.iter).startswith("T.Parallel")
        self.generic_visit(node)
        self.in_parallel = outer
        return node

    def visit_If(self, node):
        self.generic_visit(node)
        if not (self.in_parallel or "thread" in ast.unparse(node.test)):
            return node
        if isinstance(node.body[0], ast.Continue):
            return ast.Expr(_call("skip", node.test))
        test = ast.Assign([ast.Name("test", ast.Store())], node.test)
        masks = (_call("only", ast.Name("test", ast.Load()), ast.Constant(x)) for x in (1, 0))
        arms = zip(masks, (node.body, node.orelse), strict=True)
        return [test, *(ast.With([ast.withitem(mask)], body) for mask, body in arms if body)]

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "attr", "").startswith((*_TILE_OPERATIONS, "reducer_update")):
            node.args = [self._as_region(arg) for arg in node.args]
        return node

    def _as_region(self, node):
        if not isinstance(node, ast.Subscript):
            return node
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        key = [
            _call("Slice", part.lower or ast.Constant(None), part.upper or ast.Constant(None))
            if isinstance(part, ast.Slice)
            else part
            for part in parts
        ]
        return _call("region", node.value, ast.Tuple(key, ast.Load()))


def _argument(name, annotation):
    """It depends only on the name and the annotation, so it survives shrinking."""
    if annotation is None:
        return int(name[1:])
    shape, strides, dtype = annotation
    generator = torch.Generator().manual_seed(int(name[1:]))
    values = torch.randint(0 if dtype == "uint8" else -3, 4, shape, generator=generator)
    values = values.to(getattr(torch, dtype))
    if strides is None:
        return values
    return torch.empty_strided(shape, strides, dtype=values.dtype).copy_(values)


def evaluate(source):
    """The arguments of the `kernel` that `source` defines, and each tensor's contents after it."""
    language = _Language()
    names = {"T": language}
    tree = ast.fix_missing_locations(_Vectorize().visit(ast.parse(source)))
    exec(compile(tree, "<reference>", "exec"), names)
    annotations = names["kernel"].__annotations__
    arguments = {name: _argument(name, kind) for name, kind in annotations.items()}
    tensors = {
        name: _Buffer(language, value.double().clone(), annotations[name][2], False)
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor)
    }
    names["kernel"](**(arguments | tensors))
    return arguments, {name: tensor.data for name, tensor in tensors.items()}
