"""GEMMs with the work around them, in bf16 and named M×N×K, against Inductor."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import timing
from benchmarks.checks import check, count_products
from benchmarks.results import Cases, Result

ROUNDS = 40
# Inductor rounds each product to bf16 before the work that follows it.
TOLERANCE = 2**-6

Shapes = Sequence[tuple[int, ...]]
Layer = Callable[..., tuple[Tensor, ...]]


def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (F.silu(F.linear(x, gate)) * F.linear(x, up),)


def gelu(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return (F.gelu(F.linear(x, weight, bias)),)


def residual(x: Tensor, weight: Tensor, bias: Tensor, stream: Tensor) -> tuple[Tensor, ...]:
    return (stream + F.linear(x, weight, bias),)


def projections(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    return tuple(F.linear(x, weight) for weight in weights)


def measure(case: str, layer: Layer, shapes: Shapes, device: str = "cuda") -> Iterator[Result]:
    args = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    args[0] *= shapes[0][1] ** -0.5  # Activations then see values on both sides of their bends.
    torch.compiler.reset()
    contenders = {
        "TileScale": functools.partial(
            torch.compile(layer, backend="tilescale", fullgraph=True), *args
        ),
        "Inductor": functools.partial(torch.compile(layer, fullgraph=True), *args),
        "eager": functools.partial(layer, *args),
    }
    expected = layer(*(arg.float() for arg in args))
    for name, call in contenders.items():
        for actual, reference in zip(call(), expected, strict=True):
            check(name, actual, reference, TOLERANCE)
    times = timing.compare(dict(contenders), ROUNDS)
    products = count_products(contenders["TileScale"])
    yield Result(case, "µs", times.pop("TileScale"), times, *products)


_LAYERS: dict[str, tuple[Layer, Shapes]] = {
    "SwiGLU 8192x14336x4096": (swiglu, [(8192, 4096), (14336, 4096), (14336, 4096)]),
    "SwiGLU 8192x8192x2048": (swiglu, [(8192, 2048), (8192, 2048), (8192, 2048)]),
    "bias and GELU 16384x3072x768": (gelu, [(16384, 768), (3072, 768), (3072,)]),
    "bias and residual 16384x768x3072": (
        residual,
        [(16384, 3072), (768, 3072), (768,), (16384, 768)],
    ),
    "Q, K and V 8192x(2048+512+512)x2048": (
        projections,
        [(8192, 2048), (2048, 2048), (512, 2048), (512, 2048)],
    ),
}

CASES: Cases = {
    name: functools.partial(measure, layer=layer, shapes=shapes)
    for name, (layer, shapes) in _LAYERS.items()
}
