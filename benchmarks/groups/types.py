"""Grouped, fp8 and TF32 products against torch's own. Sizes are M×N×K."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.checks import PRODUCT_TOLERANCE, check
from benchmarks.results import Cases, Result

ROUNDS = 30
ops = torch.ops.tilescale

# Our call, torch's, and the result in float32.
Setup = tuple[Callable[[], Tensor], Callable[[], Tensor], Tensor]


def experts(form: str, groups: int, m: int, n: int, k: int, device: str = "cuda") -> Setup:
    """One of a layer's three products. The busiest expert gets a few times the idlest's rows."""
    shares = torch.rand(groups, generator=torch.Generator().manual_seed(0)) + 0.25
    ends = (shares.cumsum(0) / shares.sum() * m).round().int()
    spans = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    randn = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    if form == "weight gradient":
        a, b = randn(m, n).T, randn(m, k)
        expected = torch.stack([a[:, span].float() @ b[span].float() for span in spans])
    else:
        w = randn(groups, n, k)
        a, b = (randn(m, k), w.mT) if form == "forward" else (randn(m, n), w)
        expected = torch.cat([a[span].float() @ b[g].float() for g, span in enumerate(spans)])
    offs = ends.to(device)
    return lambda: ops.grouped_gemm(a, b, offs), lambda: torch._grouped_mm(a, b, offs), expected


def fp8(scaling: str, fast: bool, m: int, n: int, k: int, device: str = "cuda") -> Setup:
    def operand(lines: int, across: int, along: int) -> tuple[Tensor, Tensor, Tensor]:
        values = torch.randn(lines, k, device=device).to(torch.float8_e4m3fn)
        scales = torch.rand(lines // across, k // along, device=device) + 0.5
        spread = scales.repeat_interleave(across, 0).repeat_interleave(along, 1)
        return values, scales, values.float() * spread

    blocks = {"tensor": ((m, k), (n, k)), "row": ((1, k), (1, k)), "block": ((1, 128), (128, 128))}
    (a, of_a, exact_a), (b, of_b, exact_b) = map(
        operand, (m, n), *zip(*blocks[scaling], strict=True)
    )
    args = a, b.T, of_a.T.contiguous().T, of_b.T
    return (
        lambda: ops.scaled_gemm(*args, fast_accum=fast),
        lambda: torch._scaled_mm(*args, out_dtype=torch.bfloat16, use_fast_accum=fast),
        exact_a @ exact_b.T,
    )


def tf32(layout: str, m: int, n: int, k: int, device: str = "cuda") -> Setup:
    a, b = torch.randn(m, k, device=device), torch.randn(k, n, device=device)
    a, b = (x.T.contiguous().T if t == "t" else x for x, t in zip((a, b), layout, strict=True))

    def theirs() -> Tensor:
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        try:
            return a @ b
        finally:
            matmul.fp32_precision = before

    return lambda: ops.tf32_gemm(a, b), theirs, a @ b


def measure(case: str, setup: Callable[[], Setup]) -> Iterator[Result]:
    ours, theirs, expected = setup()
    check("TileScale", ours(), expected, PRODUCT_TOLERANCE)
    check("torch", theirs(), expected, PRODUCT_TOLERANCE)
    times = timing.compare({"TileScale": ours, "torch": theirs}, ROUNDS)
    yield Result(case, "µs", times.pop("TileScale"), times)


SETUPS: dict[str, Callable[[], Setup]] = {
    **{
        f"{groups} experts {m}x{n}x{k}, {form}": functools.partial(experts, form, groups, m, n, k)
        for groups, m, n, k in ((8, 16384, 14336, 4096), (128, 32768, 1536, 2048))
        for form in ("forward", "input gradient", "weight gradient")
    },
    "8 experts 32x14336x4096, forward": functools.partial(experts, "forward", 8, 32, 14336, 4096),
    **{
        f"fp8 {n}x{n}x{n}, {scaling} scales{', fast_accum' * fast}": functools.partial(
            fp8, scaling, fast, n, n, n
        )
        for n in (4096, 8192)
        for scaling, fast in (
            *itertools.product(("row", "tensor"), (True, False)),
            ("block", False),
        )
    },
    **{
        f"tf32 {layout} {n}x{n}x{n}": functools.partial(tf32, layout, n, n, n)
        for layout, n in (("nt", 2048), ("nt", 4096), ("nn", 4096), ("tn", 4096))
    },
}
CASES: Cases = {name: functools.partial(measure, setup=setup) for name, setup in SETUPS.items()}
