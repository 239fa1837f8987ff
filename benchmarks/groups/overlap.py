"""Attention's forward program under simpler schedules than the chosen one."""

import functools
from collections.abc import Iterator

from benchmarks import timing
from benchmarks.groups.attention import FORWARD, ROUNDS, Problem, check_heads, operands, reference
from benchmarks.results import Cases, Result
from torch_tilescale.ops.attention import kernels, results
from torch_tilescale.ops.attention.variant import CAUSAL, Mask, Variant
from torch_tilescale.runtime.executable import Executable

_OVERLAPS = ("in turns", "stage offsets")


def _schedules(problem: Problem) -> dict[str, Executable]:
    """The chooser's favourite, and its favourite of each simpler kind."""
    variant = Variant("bfloat16", problem.head_size, Mask(CAUSAL if problem.causal else None))
    chosen = kernels.forward_kernel(variant, *problem[:2], problem.queries, problem.keys)[0]
    family, sizes = chosen.family, chosen.sizes
    plain = (m for m in family.rank(sizes) if not any(word in m.summary for word in _OVERLAPS))
    one_role = family.unspecialized()
    return {
        "chosen": chosen.run,
        "producer and consumer": family.executable_of(next(family.buildable(plain))),
        "not specialized": one_role.executable_of(one_role.best(sizes)),
    }


def measure(case: str, problem: Problem, device: str = "cuda") -> Iterator[Result]:
    q, k, v, _ = operands(problem, device)
    expected = reference(q, k, v, problem.causal, None)
    calls: timing.Contenders = {}
    for name, kernel in _schedules(problem).items():
        out, statistics = results.new_out(q, v).zero_(), results.new_statistics(q)
        scale = problem.head_size**-0.5
        calls[name] = functools.partial(kernel, q, k, v, scale, out, statistics)
        calls[name]()
        check_heads(name, [out], expected)
    times = timing.compare(calls, ROUNDS)
    yield Result(case, "µs", times.pop("chosen"), times)


CASES: Cases = {p.name: functools.partial(measure, problem=p) for p in FORWARD}
