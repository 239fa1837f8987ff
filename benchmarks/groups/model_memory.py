"""The peak memory of the models' cases, with their weights, against Inductor."""

import functools
from collections.abc import Iterator

from benchmarks import memory
from benchmarks.groups.models import WORKLOADS, Run, Workload
from benchmarks.results import Cases, Result


def measure(case: str, workload: Workload, device: str = "cuda") -> Iterator[Result]:
    run = Run(workload, device)
    weights = sum(weight.nbytes for weight in run.model.parameters()) / memory.MEGABYTE
    peaks = {name: weights + memory.peak_megabytes(step) for name, step in run.checked().items()}
    ours, note = peaks["TileScale"], f"{weights:.0f} MB of weights"
    yield Result(case, "MB", ours, {"Inductor": peaks["Inductor"]}, note=note)


CASES: Cases = {name: functools.partial(measure, workload=w) for name, w in WORKLOADS.items()}
