"""A plain Triton GEMM, kept to mma.sync and cp.async."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl

_PANEL = 8


@triton.jit  # type: ignore[untyped-decorator]
def _product(  # type: ignore[no-untyped-def]  # Triton would evaluate the annotations.
    x,
    w,
    out,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0), N // COLUMNS
    m, n = tl.swizzle2d(tile // across, tile % across, M // ROWS, across, PANEL)
    rows, columns = m * ROWS + tl.arange(0, ROWS), n * COLUMNS + tl.arange(0, COLUMNS)
    left = x + rows[:, None] * K + tl.arange(0, DEPTH)[None, :]
    right = w + columns[None, :] * K + tl.arange(0, DEPTH)[:, None]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        acc = tl.dot(tl.load(left + k), tl.load(right + k), acc)
    tl.store(out + rows[:, None] * N + columns[None, :], acc.to(out.dtype.element_ty))


def without_wgmma(
    x: torch.Tensor, w: torch.Tensor, tile: tuple[int, int, int], warps: int, stages: int
) -> Callable[[], torch.Tensor] | None:
    """Runs `x @ w.T`, whose sizes the tile divides. None if this Triton insists on wgmma."""
    (m, k), n = x.shape, len(w)
    out, grid = x.new_empty(m, n), (m // tile[0] * (n // tile[1]),)

    def launch() -> Any:
        options = {"num_warps": warps, "num_stages": stages}
        return _product[grid](x, w, out, m, n, k, *tile, _PANEL, **options)

    def run() -> torch.Tensor:
        launch()
        return out

    with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"):  # Read when the first launch compiles.
        return None if "wgmma" in launch().asm["ptx"] else run
