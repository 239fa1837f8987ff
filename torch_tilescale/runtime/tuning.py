"""Measured choice: times a family's best few candidates, and keeps the winner."""

import functools
import itertools
import json
import logging
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from torch_tilescale import _torch_private
from torch_tilescale.lowering import records
from torch_tilescale.lowering.errors import CompileError
from torch_tilescale.lowering.launch import KernelSpec, TensorParam
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.runtime import cache
from torch_tilescale.runtime.binding import Layout, span
from torch_tilescale.runtime.building import build_together
from torch_tilescale.runtime.cache_space import TUNING
from torch_tilescale.runtime.executable import Executable, layout_of
from torch_tilescale.runtime.family import Family, Member, varied

RECORD_VERSION = 1
DEFAULT_CANDIDATES = 8

_Name = TypeVar("_Name")

_RECORD = "record.json"
_ROUNDS = 11
_TIME_LIMIT_MICROSECONDS = 3e6
_MOST_OF_A_KIND = 4
# A rival must win by more than the noise.
_MARGIN = 1.004
_FLUSH_BYTES = 128 << 20
_QUEUEING_CYCLES = 400_000

_log = logging.getLogger(__name__)


def size_class(sizes: Mapping[str, int]) -> dict[str, int]:
    """Each size, rounded up to 2 or 3 times a power of two: 1, 2, 3, 4, 6, 8, 12 and so on."""

    def rounded(size: int) -> int:
        step = 1 << max((size - 1).bit_length() - 2, 0)
        return ceildiv(size, step) * step

    return {name: rounded(size) for name, size in sorted(sizes.items())}


def measured_choice(
    family: Family,
    default: Member,
    sizes: Mapping[str, int],
    device: torch.device,
    make_values: Callable[[], Sequence[object]],
    count: int = DEFAULT_CANDIDATES,
    rivals: Sequence[Member] = (),
) -> Executable:
    """The fastest kernel for this GPU and size class. The values are left as they were.

    `rivals` are the first to be timed beside the default, whatever their estimates.
    """
    gpu, sizes_class = _gpu_name(device), size_class(sizes)
    key = [*family.key, str(gpu), json.dumps(sizes_class)]
    record = _read(key)
    if record and record["version"] > RECORD_VERSION:
        _log.warning("A tuning record is from a newer TileScale, so the estimates choose instead.")
        return family.executable_of(default)
    if record and record["candidates"] >= count and (kept := _load(family, record)):
        return kept
    if reason := _why_not_time(device):
        _log.warning("TileScale chooses %s by estimate, since %s.", family.name, reason)
        return family.executable_of(default)

    ranked = varied(dict.fromkeys([default, *rivals, *family.rank(sizes)]), _MOST_OF_A_KIND)
    times = _measure(_build(family, ranked, count, device), make_values())
    winner = min(times, key=lambda member: times[member] * (1 if member is default else _MARGIN))
    record = {
        "version": RECORD_VERSION,
        "kernel": family.name,
        "gpu": gpu,
        "size_class": sizes_class,
        "candidates": count,
        "program": winner.program,
        "schedule": json.loads(records.dumps(winner.candidate.schedule)),
        "microseconds": {member.summary: round(time, 2) for member, time in times.items()},
    }
    _keep(key, record)
    return family.executable_of(winner)


def vendor_wins(
    name: Sequence[str],
    sizes: Mapping[str, int],
    device: torch.device,
    ours: Callable[[], object],
    theirs: Callable[[], object],
) -> bool:
    """Whether torch's kernel is the faster for this GPU and size class. `name` starts with the
    op's. Either call may be run many times."""
    gpu, sizes_class = _gpu_name(device), size_class(sizes)
    key = ["against torch", *name, str(gpu), json.dumps(sizes_class)]
    record = _read(key)
    if record is None and not _why_not_time(device):
        calls = {"TileScale": ours, "torch": theirs}
        for call in calls.values():  # The first call tunes, loads or builds.
            call()
        times = _time(calls, lambda: None, device)
        record = {
            "version": RECORD_VERSION,
            "kernel": name[0],
            "gpu": gpu,
            "size_class": sizes_class,
            "winner": "torch" if times["torch"] * _MARGIN < times["TileScale"] else "TileScale",
            "microseconds": {who: round(time, 2) for who, time in times.items()},
        }
        _keep(key, record)
    return bool(record and record["version"] <= RECORD_VERSION and record["winner"] == "torch")


def _read(key: Sequence[str]) -> dict[str, Any] | None:
    entry = cache.lookup(TUNING, key)
    return json.loads(entry.read(_RECORD)) if entry else None


def _keep(key: Sequence[str], record: Mapping[str, object]) -> None:
    cache.store(TUNING, key, {_RECORD: json.dumps(record, indent=1).encode()})
    _log.info("Measured %(kernel)s at %(size_class)s: %(microseconds)s", record)


def _gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def _why_not_time(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "the emulator's times say nothing about a GPU"
    return "a CUDA graph is being captured" if is_capturing(device) else None


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _load(family: Family, record: Mapping[str, object]) -> Executable | None:
    try:
        schedule = records.loads(json.dumps(record["schedule"]))
        return family.executable(str(record["program"]), schedule)
    except (CompileError, LookupError) as error:
        _log.warning("A tuning record no longer fits %s, and is renewed: %s", family.name, error)
        return None


def _build(
    family: Family, ranked: Sequence[Member], count: int, device: torch.device
) -> dict[Member, Executable]:
    executables = {}

    def printed() -> Iterator[KernelSpec]:
        for member in itertools.islice(family.buildable(ranked), count):
            executables[member] = family.executable_of(member)
            yield executables[member].spec

    build_together(printed(), min(count, len(ranked)), device, f"Tuning {family.name}")
    return executables


def _measure(
    executables: Mapping[Member, Executable], values: Sequence[object]
) -> dict[Member, float]:
    """Microseconds for each member whose result agrees with the first's."""
    params = zip(next(iter(executables.values())).spec.params, values, strict=True)
    written = {
        index: value
        for index, (param, value) in enumerate(params)
        if isinstance(param, TensorParam) and param.written and isinstance(value, torch.Tensor)
    }
    stand_ins = {i: allocate(layout_of(tensor), tensor.device) for i, tensor in written.items()}
    arguments = [stand_ins.get(index, value) for index, value in enumerate(values)]

    def reset() -> None:
        for index, tensor in written.items():
            stand_ins[index].copy_(tensor.detach())

    expected: list[torch.Tensor] | None = None
    correct = {}
    for member, executable in executables.items():
        reset()
        executable(*arguments)
        expected = expected or [tensor.clone() for tensor in stand_ins.values()]
        if all(map(_agree, stand_ins.values(), expected)):
            correct[member] = functools.partial(executable, *arguments)
        else:
            _log.warning("This candidate's result differs, so it is dropped: %s", member.summary)
    device = next(value.device for value in values if isinstance(value, torch.Tensor))
    return _time(correct, reset, device)


def allocate(
    layout: Layout, device: torch.device, generator: torch.Generator | None = None
) -> torch.Tensor:
    """A tensor with this layout, holding random numbers if there is a generator."""
    dtype = getattr(torch, layout.dtype)
    skew = layout.misalignment // dtype.itemsize
    storage = torch.empty(skew + span(layout.shape, layout.strides), dtype=dtype, device=device)
    if generator:  # torch draws no fp8 numbers.
        drawn = storage if dtype.itemsize > 1 else torch.empty_like(storage, dtype=torch.float16)
        storage.copy_(drawn.normal_(generator=generator))
    return storage.as_strided(layout.shape, layout.strides, skew)


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Schedules differ at most in the order of sums."""
    if not found.is_floating_point() or not found.numel():
        return torch.equal(found, expected)
    tolerance = max(2 * torch.finfo(found.dtype).eps, 1e-5)
    if found.element_size() == 1:  # torch has no arithmetic in fp8.
        found, expected = found.float(), expected.float()
    scale = expected.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float64).item()
    return torch.allclose(found, expected, tolerance, tolerance * scale, equal_nan=True)


def _time(
    calls: Mapping[_Name, Callable[[], object]], reset: Callable[[], None], device: torch.device
) -> dict[_Name, float]:
    """Medians of interleaved runs, each from a cold L2 and queued before the GPU reaches it."""
    samples: dict[_Name, list[float]] = {name: [] for name in calls}
    order, draws = list(calls), random.Random()
    with torch.cuda.device(device):
        flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device=device)
        for _ in range(_ROUNDS):
            # Every fourth run is slower, and a regular order can give them all to one rival.
            draws.shuffle(order)
            for name in order:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                reset()
                _torch_private.pause_gpu(_QUEUEING_CYCLES)
                flush.sum()
                start.record()
                calls[name]()
                end.record()
                end.synchronize()
                samples[name].append(start.elapsed_time(end) * 1e3)
            if sum(map(sum, samples.values())) > _TIME_LIMIT_MICROSECONDS:
                break
    return {name: statistics.median(times) for name, times in samples.items()}
