"""Attention under a causal mask that arrives as a tensor, against our own `is_causal`."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import timing
from benchmarks.groups.attention import FORWARD, ROUNDS, Problem, check_heads, operands, reference
from benchmarks.results import Cases, Result


def _causal_mask(q: Tensor) -> Tensor:
    positions = torch.arange(q.size(2), device=q.device)
    return positions.unsqueeze(1) >= positions


def _opaque(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    return functools.partial(torch.ops.tilescale.attention, q, k, v, _causal_mask(q))


def _built_in_the_graph(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    @torch.compile(backend="tilescale", fullgraph=True, dynamic=False)
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, _causal_mask(q), enable_gqa=True)

    return functools.partial(attend, q, k, v)


MASKS = {"opaque": _opaque, "built in the graph": _built_in_the_graph}


def measure(case: str, problem: Problem, mask: str, device: str = "cuda") -> Iterator[Result]:
    """Each call pays for any pass over its mask, which a model's layers would share."""
    q, k, v, _ = operands(problem, device)
    calls: timing.Contenders = {
        "TileScale": MASKS[mask](q, k, v),
        "is_causal": functools.partial(torch.ops.tilescale.attention, q, k, v, is_causal=True),
    }
    expected = reference(q, k, v, True, None)
    for name, call in calls.items():
        check_heads(name, [torch.as_tensor(call())], expected)
    times = timing.compare(calls, ROUNDS)
    yield Result(case, "µs", times.pop("TileScale"), times)


CASES: Cases = {
    f"{mask}, {problem.name}": functools.partial(measure, problem=problem, mask=mask)
    for mask in MASKS
    for problem in FORWARD
    if problem.causal
}
