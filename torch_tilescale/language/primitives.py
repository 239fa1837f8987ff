"""What a program that works thread by thread needs: barriers, shuffles, printing and CUDA text."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch_tilescale.language import maths, values
from torch_tilescale.language.buffers import Element, Tile
from torch_tilescale.language.builder import Annotations, current, mistake, settle
from torch_tilescale.language.loops import each_of, serial
from torch_tilescale.language.operations import Operand, region_of
from torch_tilescale.language.values import Scalar, Value, to_expr, to_index
from torch_tilescale.lowering.dtypes import is_float, working_dtype
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.names import MATHS_FUNCTIONS
from torch_tilescale.lowering.ir.nodes import Invoke, Region, Sync
from torch_tilescale.lowering.machine import WARP

_ALL_LANES = 2**WARP - 1


def invoke(call: Invoke, dtype: str | None = None, annotations: Annotations = None) -> Any:
    """Runs here and once, however often its result of type `dtype` is used."""
    builder = current()
    result = builder.register("result", str(dtype)) if dtype else None
    builder.emit(replace(call, result=result), settle(annotations))
    return Value(result.load(0)) if result else None


def sync_threads(
    barrier_id: int | None = None,
    arrive_count: int | None = None,
    *,
    annotations: Annotations = None,
) -> None:
    """The threads that run this part of the program meet. `arrive_count` says how many they are,
    and the compiler picks the barrier, whatever `barrier_id` is."""
    if arrive_count is not None and type(arrive_count) is not int:
        raise mistake(f"arrive_count is {arrive_count!r}; it must be a constant.")
    current().emit(Sync(arrive_count), settle(annotations))


def _from_lane(value: Scalar, source: Callable[[Value, Value], Any], width: int) -> Value:
    """`source` is given this lane and its place among `width`, and says whose value it takes."""
    builder = current()
    if builder.inside("parallel"):
        raise mistake(
            "A shuffle needs a whole warp, and the iterations of T.Parallel belong to no lanes.",
            "Use T.reduce_sum and its like on a fragment.",
        )
    if width not in (1, 2, 4, 8, 16, WARP):
        raise mistake(f"width is {width!r}; it must be a power of two, up to {WARP}.")
    sent, lane = Value(to_expr(value)), Value(builder.thread) % WARP
    wide = working_dtype(sent.dtype)
    args = to_expr(sent, wide), to_index(source(lane, lane % width))
    received: Value = invoke(Invoke("ts::shuffle_xor", args, "warp"), wide)
    return received.astype(sent.dtype)


def shfl_xor(value: Scalar, delta: Any, width: int = WARP) -> Value:
    """The value of the lane whose number differs from this one's in the bits of `delta`."""

    def source(lane: Value, place: Value) -> Any:
        if width == WARP:
            return delta % WARP
        return maths.if_then_else(lane ^ delta % WARP < lane - place + width, delta % WARP, 0)

    return _from_lane(value, source, width)


def shfl_down(value: Scalar, delta: Any, width: int = WARP) -> Value:
    """The value of the lane `delta` higher. Past the end of its group, a lane keeps its own."""
    return _shifted(value, delta, width)


def shfl_up(value: Scalar, delta: Any, width: int = WARP) -> Value:
    return _shifted(value, -delta, width)


def _shifted(value: Scalar, step: Any, width: int) -> Value:
    def source(lane: Value, place: Value) -> Any:
        exists = (place + step >= 0) & (place + step < width)
        return maths.if_then_else(exists, lane ^ (lane + step), 0)

    return _from_lane(value, source, width)


def shfl_sync(value: Scalar, lane: Any, width: int = WARP) -> Value:
    """The value of that lane in this one's group."""
    return _from_lane(value, lambda _, place: place ^ lane % width, width)


def tvm_warp_shuffle(mask: int, value: Scalar, lane: Any, width: int, warp_size: int) -> Value:
    if values.plain(mask) not in (-1, _ALL_LANES) or warp_size != WARP:
        raise mistake(f"A shuffle takes all {WARP} lanes, and this one has the mask {mask!r}.")
    return shfl_sync(value, lane, width)


def _warp_reduction(combine: Callable[[Any, Any], Any]) -> Callable[[Scalar], Value]:
    def reduce(value: Scalar) -> Value:
        """Every lane gets the same result."""
        given = Value(to_expr(value))
        total = given.astype(working_dtype(given.dtype))
        for delta in (16, 8, 4, 2, 1):
            total = total.held("partial")
            total = combine(total, shfl_xor(total, delta))
        return total.astype(given.dtype) if is_float(given.dtype) else total

    return reduce


warp_reduce_sum = _warp_reduction(lambda a, b: a + b)
warp_reduce_max, warp_reduce_min = _warp_reduction(maths.max), _warp_reduction(maths.min)


def print(obj: "Scalar | Operand | None" = None, msg: str = "") -> None:
    """Prints a number from each thread that reaches this, or each element of a tile once."""
    if isinstance(obj, str):
        obj, msg = None, obj
    if not isinstance(msg, str):
        raise mistake(f"msg is {msg!r}; it must be a string.")
    if not isinstance(obj, Tile | Region):
        return _print_line(msg, True, "", [], obj)
    tile = region_of(obj)
    buffer, per_thread = tile.buffer, tile.buffer.space == "local"
    for at in _in_order(tile.shape) if per_thread else each_of(tile.shape):
        indices = tuple(map(scalar.lift, tile.element(at)))
        label = f"{buffer.name}[{', '.join(['%d'] * len(indices))}] = "
        _print_line(msg, per_thread, label, list(indices), Element(buffer, indices))


def _in_order(shape: tuple[int, ...]) -> Any:
    if not shape:
        yield []
        return
    for index in serial(shape[0]).trace(["i"]):
        yield from ([index.expr, *rest] for rest in _in_order(shape[1:]))


def _print_line(message: str, per_thread: bool, label: str, indices: list[Any], value: Any) -> None:
    builder = current()
    axes = builder.kernel().axes
    thread = [builder.thread] * (per_thread and not builder.inside("parallel"))
    place = f"block {', '.join(['%d'] * len(axes))}{' thread %d' * len(thread)}:"
    numbers = []
    if value is not None:
        dtype = Value(to_expr(value)).dtype
        wide = "float64" if is_float(dtype) else "uint64" if dtype == "uint64" else "int64"
        label += {"int64": "%lld", "uint64": "%llu"}.get(wide, "%.17g" if dtype == wide else "%.9g")
        numbers = [to_expr(value, wide)]
    text = " ".join(filter(None, [place, message.replace("%", "%%"), label]))
    invoke(Invoke("ts::print", (f"{text}\n", *axes, *thread, *indices, *numbers), "print"))


@dataclass(frozen=True)
class Pointer:
    element: Region
    writes: bool


def access_ptr(base: Operand, access_type: str = "r") -> object:
    """The address of an element for `T.call_extern`, which reads ("r") or writes ("w") there."""
    if access_type not in ("r", "w", "rw"):
        raise mistake(f"The kind of access is {access_type!r}; it must be 'r', 'w' or 'rw'.")
    region = region_of(base[(0,) * len(base.shape)] if isinstance(base, Tile) else base)
    buffer = region.buffer
    if buffer.space == "fragment":
        raise mistake(f"{buffer.name} is spread over the threads, so it has no address.")
    if buffer.space == "shared" and buffer.shared_layout.swizzle:
        raise mistake(
            f"{buffer.name} is swizzled, so its elements do not follow each other in memory.",
            "Give it one dimension, or copy the elements to T.alloc_local.",
        )
    return Pointer(Region(buffer, region.origin, (1,) * len(region.origin)), "w" in access_type)


def import_source(source: str | None) -> None:
    """Puts CUDA text before the kernel."""
    if not isinstance(source, str | None):
        raise mistake(f"T.import_source was given {source!r}; it takes CUDA text.")
    if source:
        current().use_cuda(source)


def call_extern(*given: Any, dtype: object = None, annotations: Annotations = None) -> Any:
    """Each thread that reaches this calls a CUDA function: `(dtype, name, *args)`, or with `dtype`
    by keyword. "handle" or "void" is no result, nor has a function that is declared `void` any."""
    if dtype is None and given:
        dtype, given = given[0], given[1:]
    name: Any = given[0] if given else None
    args = given[1:]
    function = re.fullmatch(r"(?:\w+::)*(\w+)(<[\w\s,:]*>)?", name) if type(name) is str else None
    if function is None:
        raise mistake(f"T.call_extern takes a type and then a function's name, and got {name!r}.")
    built_in = function[1].startswith("__") or function[1] in MATHS_FUNCTIONS
    if not (built_in or any(function[1] in source for source in current().sources)):
        raise mistake(f"Nothing defines {name}.", "Pass its text to T.import_source before this.")
    current().use_cuda()
    pointers = [arg for arg in args if isinstance(arg, Pointer)]
    written = tuple(pointer.element.buffer for pointer in pointers if pointer.writes)
    operands = tuple(arg.element if isinstance(arg, Pointer) else to_expr(arg) for arg in args)
    void = any(re.search(rf"\bvoid\s+{function[1]}\s*\(", text) for text in current().sources)
    result = None if void or dtype in ("handle", "void") else values.dtype(dtype)
    return invoke(Invoke(f"::{name}", operands, "extern", written), result, annotations)
