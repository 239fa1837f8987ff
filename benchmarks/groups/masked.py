"""Attention under models' masks and dropout, against torch's SDPA with the mask built before."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import timing
from benchmarks.groups.attention import FORWARD, Problem, check_heads, operands
from benchmarks.results import Cases, Result

ROUNDS = 15
DROPOUT = 0.1
PROBLEM = FORWARD[0]

# From the queries' and keys' indices, and a length for each batch, or a bias.
Build = Callable[[Tensor, Tensor, Tensor], Tensor]


def _finite_padding(query: Tensor, key: Tensor, lengths: Tensor) -> Tensor:
    hidden = (key > query) | (key >= lengths)
    return hidden.bfloat16() * torch.finfo(torch.bfloat16).min


MASKS: dict[str, Build] = {
    "window of a quarter": lambda query, key, _: (key <= query) & (query - key < len(key) // 4),
    "padding": lambda query, key, lengths: key < lengths,
    "causal in segments": lambda query, key, n: (key <= query) & ((key < n) == (query < n)),
    "causal and padding, additive": _finite_padding,
    "bias": lambda query, key, bias: bias,
}


def measure(
    case: str, mask: str, training: bool, problem: Problem = PROBLEM, device: str = "cuda"
) -> Iterator[Result]:
    *leaves, grad = operands(problem, device)
    leaves, length = [x.requires_grad_(training) for x in leaves], problem.keys
    given = torch.linspace(length / 2, length, problem.batch).long().view(-1, 1, 1, 1).to(device)
    if mask == "bias":
        given = grad.new_empty(1, problem.heads, length, length).normal_()

    def build(given: Tensor) -> Tensor:
        positions = torch.arange(length, device=device)
        return MASKS[mask](positions.unsqueeze(1), positions, given)

    def attend(q: Tensor, k: Tensor, v: Tensor, given: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, build(given))

    def step(forward: Callable[..., Tensor], last: Tensor) -> Sequence[Tensor]:
        out = forward(*leaves, last)
        return out, *(torch.autograd.grad(out, leaves, grad) if training else ())

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="tilescale", fullgraph=True, dynamic=False)
    ours = functools.partial(step, compiled, given)
    peer = functools.partial(step, scaled_dot_product_attention, build(given))
    check_heads("TileScale", ours(), [x.detach().float() for x in peer()])
    times = timing.compare({"TileScale": ours, "SDPA": peer}, ROUNDS)
    yield Result(case, "µs", times.pop("TileScale"), times)


def measure_dropout(case: str, problem: Problem, device: str = "cuda") -> Iterator[Result]:
    """The contenders drop different weights. On values of 1, each gives the share that it kept."""
    *leaves, grad = operands(problem, device)
    q, k, v = (x.requires_grad_() for x in leaves)

    def step(attend: Callable[..., Tensor], v: Tensor) -> Sequence[Tensor]:
        out = attend(q, k, v, is_causal=problem.causal, dropout_p=DROPOUT)
        return out, *torch.autograd.grad(out, (q, k, v), grad)

    contenders: dict[str, Callable[..., Tensor]] = {
        "TileScale": torch.ops.tilescale.attention,
        "SDPA": scaled_dot_product_attention,
    }
    for name, attend in contenders.items():
        shares = step(attend, torch.ones_like(v, requires_grad=True))[0].float()
        if not (abs(shares.mean() - 1) < 0.01 < shares.std()):
            raise AssertionError(f"{name} does not drop weights and scale the rest.")
    calls: timing.Contenders = {n: functools.partial(step, f, v) for n, f in contenders.items()}
    times = timing.compare(calls, ROUNDS)
    yield Result(case, "µs", times.pop("TileScale"), times)


CASES: Cases = {
    f"{mask}, {'training' if training else 'forward'}": functools.partial(
        measure, mask=mask, training=training
    )
    for training in (False, True)
    for mask in MASKS
}
CASES |= {
    f"dropout, {p.name}, training": functools.partial(measure_dropout, problem=p)
    for p in FORWARD[3:5]
}
