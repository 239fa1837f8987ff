"""A linear layer and its cross-entropy, forward and backward, against Inductor. A case is tokens,
classes and features."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import memory, timing
from benchmarks.checks import check, count_calls
from benchmarks.groups.models import BACKENDS
from benchmarks.results import Cases, Result

ROUNDS = 15
TOLERANCE = 2**-6


def head(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def measure(
    case: str, tokens: int, classes: int, features: int, device: str = "cuda"
) -> Iterator[Result]:
    with torch.device(device):
        x, weight = (torch.randn(n, features, dtype=torch.bfloat16) for n in (tokens, classes))
        target = torch.randint(classes, (tokens,))
    trained = x.requires_grad_(), weight.mul_(features**-0.5).requires_grad_()

    def step(loss_of: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        loss = loss_of(*trained, target)
        return loss.detach(), *torch.autograd.grad(loss, trained)

    torch.compiler.reset()
    contenders: timing.Contenders = {}
    expected = step(head)
    for name, backend in BACKENDS.items():
        compiled = torch.compile(head, backend=backend, fullgraph=True)
        for actual, reference in zip(step(compiled), expected, strict=True):
            check(name, actual, reference.float(), TOLERANCE)
        contenders[name] = functools.partial(step, compiled)

    gradients = (x.nbytes + weight.nbytes) / memory.MEGABYTE
    extra = (f"{n} {memory.peak_megabytes(call) - gradients:.0f}" for n, call in contenders.items())
    note = f"MB beyond inputs and gradients: {', '.join(extra)}"
    (taken,) = count_calls(contenders["TileScale"], ["_linear_loss_parts"])
    times = timing.compare(contenders, ROUNDS)
    yield Result(case, "µs", times.pop("TileScale"), times, taken, 1 - taken, note)


CASES: Cases = {
    "x".join(map(str, sizes)): functools.partial(
        measure, tokens=sizes[0], classes=sizes[1], features=sizes[2]
    )
    for sizes in ((8192, 128256, 2048), (16384, 50257, 768), (12000, 32000, 4096))
}
