"""Flags and barriers in global memory, between blocks and between ranks."""

from collections.abc import Callable
from typing import Any

from torch_tilescale.language.atomics import on_element
from torch_tilescale.language.buffers import Element, Tile, Variable
from torch_tilescale.language.builder import current, here, mistake
from torch_tilescale.language.extern import Pointer
from torch_tilescale.language.operations import region_of
from torch_tilescale.language.parallel_loops import each_of
from torch_tilescale.language.peers import get_num_ranks, get_rank
from torch_tilescale.language.primitives import invoke, sync_threads
from torch_tilescale.language.remote import Peer, at_peer, is_here
from torch_tilescale.language.values import Scalar, Value, to_expr
from torch_tilescale.lowering.ir import peers, scalar
from torch_tilescale.lowering.ir.nodes import If, Invoke, Order
from torch_tilescale.lowering.peer_arguments import MAX_RANKS

_SCOPES = ("cta", "gpu", "sys")
_RELAXED = ("weak", "volatile", "relaxed")
# A barrier of one GPU starts at this, less its count, so memory of zeros is a closed one.
_OPEN = 2**31


def _element(operand: object, peer: Peer = None, keyword: str = "") -> Element:
    if isinstance(operand, Tile):
        operand = operand[(0,) * len(operand.shape)]
    if not isinstance(operand, Element | Pointer):
        raise mistake(f"This takes one element, such as X[i], and got {operand!r}.")
    own = operand.element if isinstance(operand, Pointer) else region_of(operand)
    region = at_peer(own, peer, keyword)
    return Element(region.buffer, region.origin)


def _one_of(keyword: str, given: object, allowed: tuple[str, ...]) -> Any:
    name = str(getattr(given, "name", given)).lower()
    if name not in allowed:
        raise mistake(f"{keyword} is {given!r}; it must be one of {allowed}.")
    return name


def _order(sem: object, *ordered: str) -> Any:
    name = _one_of("sem", sem, (*_RELAXED, *ordered))
    return name if name in ordered else "relaxed"


def _is_system(scope: object, peer: Peer) -> bool:
    """No narrower scope takes in a peer."""
    return _one_of("scope", scope, _SCOPES) == "sys" or not is_here(peer)


def st(
    dst: object,
    value: Scalar,
    scope: str = "gpu",
    sem: str = "weak",
    na: bool = False,
    dst_pe: Peer = -1,
) -> None:
    """Each thread that reaches this stores one element. `na` is a hint that changes nothing."""
    target, order, system = (
        _element(dst, dst_pe, "dst_pe"),
        _order(sem, "release"),
        _is_system(scope, dst_pe),
    )
    if sem == "weak":
        return target.store(value)
    on_element("store", target, value, order, False, None, system)


def ld(
    src: object,
    value: Element | Variable,
    scope: str = "gpu",
    sem: str = "weak",
    na: bool = False,
    nc: bool = False,
    src_pe: Peer = -1,
) -> None:
    """Each thread that reaches this loads one element into `value`."""
    source, order, system = (
        _element(src, src_pe, "src_pe"),
        _order(sem, "acquire"),
        _is_system(scope, src_pe),
    )
    if not isinstance(value, Element | Variable):
        raise mistake(f"T.ld loads into an element or a T.alloc_var, and got {value!r}.")
    weak = sem == "weak"
    value.store(source if weak else on_element("load", source, None, order, True, None, system))


def atom_add(target: object, value: Scalar, scope: str = "gpu", sem: str = "relaxed") -> Value:
    """Adds to one element, and gives what it held."""
    order, system = _order(sem, "acquire", "release", "acq_rel"), _is_system(scope, None)
    old: Value = on_element("add", _element(target), value, order, True, None, system)
    return old


def _wait(
    test: str, flag: Element, expected: Scalar, order: Order = "acquire", within_gpu: bool = False
) -> None:
    buffer = flag.buffer
    if buffer.space != "global" or buffer.element_bytes < 4:
        raise mistake(
            f"A wait needs a tensor of 32 or 64 bits, and {buffer.name} is {buffer.space} "
            f"{buffer.dtype}."
        )
    args = region_of(flag), to_expr(expected, flag.dtype), peers.PATIENCE
    name = f"ts::wait_for<ts::Until::{test}>"
    invoke(Invoke(name, args, "atomic", order=order, system=True, within_gpu=within_gpu))


def _waiter(test: str) -> Callable[..., None]:
    def wait(
        value: object,
        expected: Scalar,
        peer: Peer = -1,
        *,
        scope: str = "sys",
        semantics: str = "acquire",
    ) -> None:
        """Each thread that reaches this waits for rank `peer`'s element, within a time limit.
        It always acquires, from the whole system."""
        within_gpu = not _is_system(scope, peer)
        _one_of("semantics", semantics, (*_RELAXED, "acquire"))
        _wait(test, _element(value, peer, "peer"), expected, within_gpu=within_gpu)

    return wait


wait_eq, wait_ne, wait_ge, wait_le, wait_gt, wait_lt = map(
    _waiter, ("eq", "ne", "ge", "le", "gt", "lt")
)


def fence_gpu() -> None:
    invoke(Invoke("ts::fence_memory", (), "fence", order="acq_rel"))


fence_cta = fence_gpu


def fence_sys() -> None:
    invoke(Invoke("ts::fence_system", (), "fence", order="acq_rel", system=True))


def _for_the_block(count: int | Value, action: Callable[[Value], None]) -> None:
    """`count` threads act for all. The barriers on both sides extend their ordering to the rest."""
    builder = current()
    sync_threads()
    for (index,) in each_of([MAX_RANKS]):
        with builder.block("branch") as frame:
            action(Value(index))
        builder.emit(If((Value(index) < count).expr, tuple(frame.body), where=here()))
    sync_threads()


def _gpu_barrier(barrier: object) -> Element:
    word = _element(barrier)
    if (word.buffer.space, word.dtype) != ("global", "uint32"):
        raise mistake(f"This barrier must be a uint32 tensor, and {word.buffer.name} is not.")
    return word


def init_barrier_gpu(barrier: object, expected: int | Value) -> None:
    """Sets up a barrier for one use by `expected` blocks, in a launch before theirs."""
    word = _gpu_barrier(barrier)
    word.store(word.dtype(_OPEN) - word.dtype(expected))


def arrive_barrier_gpu(barrier: object) -> None:
    _for_the_block(1, lambda _: on_element("add", _gpu_barrier(barrier), 1, "release", False, None))


def wait_barrier_gpu(barrier: object) -> None:
    _for_the_block(1, lambda _: _wait("ge", _gpu_barrier(barrier), _OPEN, within_gpu=True))


def sync_barrier_gpu(barrier: object) -> None:
    arrive_barrier_gpu(barrier)
    wait_barrier_gpu(barrier)


def _meet(barrier: object, ordered: bool) -> None:
    """Entry `s` counts the arrivals of the rank `s` before this one, less those that were waited
    for. A rank is never more than one meeting ahead, and the entries end as zeros."""
    first = _element(barrier)
    buffer, (*outer, start) = first.buffer, first.indices
    if (buffer.space, buffer.dtype) != ("global", "int32"):
        raise mistake(f"This barrier must be an int32 tensor, and {buffer.name} is not.")
    spans = zip(first.indices, buffer.shape, strict=True)
    tests = [test for index, size in spans for test in (index >= 0, index < size)]
    has_room = scalar.all_of([*tests, start + peers.RANKS <= buffer.shape[-1]])
    give_up = Invoke("ts::give_up", (f"{buffer.name} needs an entry for each rank",), "extern")
    current().emit(If(scalar.tirx.Not(has_room), (give_up,)))

    def with_one_peer(step: Value) -> None:
        entry = Element(buffer, (*outer, start + step.expr))
        theirs = _element(entry, (get_rank() + step) % get_num_ranks())
        on_element("add", theirs, 1, "release" if ordered else "relaxed", False, None, True)
        _wait("ge", entry, 1, "acquire" if ordered else "relaxed")
        on_element("add", entry, -1, "relaxed", False, None, True)

    _for_the_block(get_num_ranks(), with_one_peer)


def barrier_blocks(barrier: object) -> None:
    """One block of each rank meets the others, and then sees what they wrote before."""
    _meet(barrier, ordered=True)


def sync_blocks(barrier: object) -> None:
    """The same meeting, which orders no access to memory."""
    _meet(barrier, ordered=False)
