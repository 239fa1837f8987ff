"""The symmetric heaps of this process, and what a launch learns from them."""

import math
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch.distributed as dist

from torch_tilescale import _torch_private
from torch_tilescale.lowering import peer_arguments as names
from torch_tilescale.lowering.launch import KernelSpec, TensorParam
from torch_tilescale.runtime.binding import Layout
from torch_tilescale.runtime.errors import ArgumentError

NOT_IN_A_GRAPH = (
    "A signal, wait or barrier between ranks cannot be in a graph, which would move the accesses "
    "to other tensors across it. In a backward pass, call it from a torch.autograd.Function. If a "
    "wait is for this GPU's own signal, give it scope='gpu'."
)

_TIMEOUT = "TILESCALE_PEER_TIMEOUT"
# NCCL's limit. A late rank may be compiling, or saving a checkpoint.
_DEFAULT_SECONDS = 600.0
_Launch = Callable[[tuple[int, ...]], None]


@dataclass(frozen=True, eq=False)
class Heap:
    """`starts` is where each rank's `size` bytes are mapped here. `table` and `counters` are
    addresses in this rank's, and `meet` clears the counters and waits for all the ranks.
    It stops them unless all give it the same number."""

    group: str
    rank: int
    starts: tuple[int, ...]
    size: int
    table: int
    counters: int
    meet: Callable[[int], None]

    def holds(self, address: int) -> bool:
        return 0 <= address - self.starts[self.rank] < self.size


open_heaps: list[Heap] = []


def heap_at(address: int) -> Heap | None:
    return next((heap for heap in open_heaps if heap.holds(address)), None)


def stay_out_of_graphs() -> None:
    """Dynamo can end its graph here. Any other tracer would leave the caller's launch out."""
    _torch_private.stop_dynamo(NOT_IN_A_GRAPH)
    if _torch_private.is_tracing():
        raise ArgumentError(NOT_IN_A_GRAPH)


def exchanged(spec: KernelSpec) -> dict[str, str]:
    """The symmetric tensor that the kernel gathers into or sums, if any, and which it does."""
    kinds = names.GATHERED, names.SUMMED
    return {n.removeprefix(k): k for n in spec.peer_arguments for k in kinds if n.startswith(k)}


def refuse_tuning(spec: KernelSpec) -> None:
    if names.PATIENCE in spec.peer_arguments:
        raise ArgumentError(
            f"{spec.name} waits for signals, so it cannot be tuned: the ranks would run it "
            "different numbers of times, and wait for each other in vain."
        )


def refuse_tuning_on_copies(spec: KernelSpec) -> None:
    refuse_tuning(spec)
    for param in spec.params:
        is_remote = names.TABLE + param.name in spec.peer_arguments
        if is_remote and isinstance(param, TensorParam) and param.written:
            raise ArgumentError(
                f"{spec.name} writes {param.name} and reaches it on other ranks, so its schedules "
                "cannot be timed: they would write to a copy, which is not symmetric."
            )


def with_peers(
    spec: KernelSpec,
    layouts: Mapping[str, Layout],
    launch: _Launch,
    usual: Callable[[], Heap | None],
) -> _Launch:
    """A launch that adds the peers' arguments. `usual` serves a call with no symmetric tensor."""
    wanted = spec.peer_arguments
    places = {p.name: i for i, p in enumerate(spec.params) if isinstance(p, TensorParam)}
    remote = [name.removeprefix(names.TABLE) for name in wanted if name.startswith(names.TABLE)]
    exchanges = [
        (name, kind, _digest(kind, layouts[name].dtype, layouts[name].shape, spec.cell))
        for name, kind in exchanged(spec).items()
    ]

    def run(words: tuple[int, ...]) -> None:
        heaps = {name: heap for name, i in places.items() if (heap := heap_at(words[i]))}
        values = dict(zip((names.RANK, names.RANKS), _place(spec, heaps, usual()), strict=True))
        values[names.PATIENCE] = _patience()
        for name in remote:
            if (heap := heaps.get(name)) is None:
                raise ArgumentError(
                    f"{spec.name}: {name} is not symmetric, and the kernel reaches it on other "
                    "ranks. It must come from an allocator that is still open, and not be empty. "
                    "Tuning and torch.compile can pass a kernel other tensors than the caller's."
                )
            values[names.TABLE + name] = heap.table
        for name, kind, digest in exchanges:
            heap, needed = heaps[name], values[names.RANKS] - (kind == names.GATHERED)
            if (slots := layouts[name].shape[0]) < needed:
                raise ArgumentError(
                    f"{spec.name}: {name} has {slots} slots; it needs {needed} in a group of "
                    f"{values[names.RANKS]} ranks."
                )
            values[kind + name] = heap.counters
            heap.meet(digest + words[places[name]] - heap.starts[heap.rank])
        launch((*words, *(values[name] for name in wanted)))

    return run


def _digest(*facts: object) -> int:
    return zlib.crc32(" ".join(map(str, facts)).encode())


def _place(spec: KernelSpec, heaps: Mapping[str, Heap], usual: Heap | None) -> tuple[int, int]:
    """This rank's number, and the size of its group."""
    if len({heap.group for heap in heaps.values()}) > 1:
        raise ArgumentError(f"{spec.name}: {[*heaps]} are symmetric over different groups.")
    if heap := next(iter(heaps.values()), usual):
        rank, count = heap.rank, len(heap.starts)
    elif dist.is_available() and dist.is_initialized():
        rank, count = dist.get_rank(), dist.get_world_size()
    else:
        rank, count = 0, 1
    assert spec.ranks
    least, most = spec.ranks
    if not least <= count <= most:
        needed = f"reaches rank {least - 1}" if count < least else f"works with at most {most}"
        needed = f"has a mesh of {most}" if least == most else needed
        raise ArgumentError(f"{spec.name} {needed}, and its group has {count} ranks.")
    return rank, count


def _patience() -> int:
    text = os.environ.get(_TIMEOUT)
    try:
        seconds = float(text) if text else _DEFAULT_SECONDS
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ArgumentError(f"{_TIMEOUT} is {text!r}; it must be a positive number of seconds.")
    return int(min(seconds * 1000, 2**31 - 1))
