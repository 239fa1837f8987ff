"""The logic of the benchmarks of few rows, on small problems and with a made-up clock."""

import pytest

from benchmarks import timing
from benchmarks.groups import skinny
from torch_tilescale.runtime.executable import Executable


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    def compare(contenders, rounds):
        return {name: 2.0 if name in ("TileScale", "off") else 3.0 for name in contenders}

    monkeypatch.setattr(timing, "compare", compare)


def test_every_split_is_checked_and_timed():
    (result,) = skinny.measure("case", 2, 64, 1024, counts=True, device="cpu")
    assert result.ratio == 1.5
    assert result.note == (
        "16x64x128 in 4 splits; 64x64x64: 3.0, 16x64x128: 3.0, 16x64x128 in 2 splits: 3.0, "
        "16x64x128 in 4 splits: 3.0"
    )


def test_a_chain_runs_a_kernel_of_its_own_under_each_setting(monkeypatch):
    specs, prepare = [], Executable.prepare
    monkeypatch.setattr(
        Executable, "prepare", lambda self, *args: specs.append(self.spec) or prepare(self, *args)
    )
    (result,) = skinny.measure_chain("case", 2, 64, 64, device="cpu")
    assert (result.ratio, result.ours) == (None, 2.0)
    assert result.note == "cuBLAS: 3.0, dependent launch: 3.0, with prefetch: 3.0"
    kinds = [(spec.dependent, "tma_prefetch" in spec.source) for spec in specs]
    assert kinds == [(False, False), (True, False), (True, True)]
