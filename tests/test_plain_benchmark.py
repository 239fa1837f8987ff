"""The benchmark of users' programs, on small problems and with a made-up clock."""

import pytest
import torch

from benchmarks import timing
from benchmarks.groups import attention, plain


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    times = {"TileScale": 2.0, "cuBLAS": 3.0, "cuDNN": 3.0}
    monkeypatch.setattr(timing, "compare", lambda calls, rounds: {n: times[n] for n in calls})


@pytest.mark.parametrize("layout", sorted({layout for layout, *_ in plain.PRODUCTS}))
def test_gemm(layout):
    (result,) = plain.measure_gemm("small", layout, 40, 72, 88, "cpu")
    assert result.ratio == 1.5


def test_attention_with_shared_keys(monkeypatch):
    monkeypatch.setattr(attention, "PEER", torch.nn.attention.SDPBackend.MATH)
    problem = attention.Problem(1, 4, 2, 130, 64, causal=True)
    (result,) = plain.measure_attention("small", problem, plain.flash_attention, "cpu")
    assert result.ratio == 1.5
