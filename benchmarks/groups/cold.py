"""The models' first calls, in new processes with empty caches, against Inductor."""

import functools
import tempfile
import time
from collections.abc import Iterator

from benchmarks.groups.models import BACKENDS, WORKLOADS, Run, Workload
from benchmarks.processes import in_new_process
from benchmarks.results import Cases, Result


def _first_call(workload: Workload, backend: str, device: str) -> float:
    run = Run(workload, device)
    run.step(run.model)[-1].cpu()  # Loads the libraries that eager needs too.
    start = time.perf_counter()
    run.compiled(backend)()[-1].cpu()
    return time.perf_counter() - start


def measure(case: str, workload: Workload, device: str = "cuda") -> Iterator[Result]:
    seconds = {}
    for name, backend in BACKENDS.items():
        with tempfile.TemporaryDirectory(prefix="tilescale-benchmark-") as cache:
            seconds[name] = in_new_process(cache, _first_call, workload, backend, device)
    ours = seconds.pop("TileScale")
    yield Result(
        case, "s", ours, seconds, note=f"{ours / seconds['Inductor']:.2f} times Inductor's"
    )


CASES: Cases = {name: functools.partial(measure, workload=w) for name, w in WORKLOADS.items()}
