"""The row benchmark's logic, on small problems and with a made-up clock."""

import pytest
import torch

from benchmarks import timing
from benchmarks.groups import rows
from benchmarks.groups.rows import Problem


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch):
    monkeypatch.setattr(timing, "compare", lambda calls, rounds: dict.fromkeys(calls, 2.0))
    monkeypatch.setattr(rows, "COPY_BYTES", 19 * 768)


@pytest.mark.parametrize(
    ("op", "backward", "passes"),
    [("softmax", False, 2), ("layer_norm", True, 3), ("cross_entropy", False, 1)],
)
def test_the_peer_is_a_copy_of_the_bytes_that_must_move(op, backward, passes):
    (result,) = rows.measure_direct("case", Problem(op, 19, 768), backward, device="cpu")
    assert result.ratio == pytest.approx(passes)


def test_a_contender_that_skips_the_last_row_is_refused():
    def wrong(x):
        return x.softmax(-1) * (torch.arange(19) < 18).unsqueeze(1)

    with pytest.raises(AssertionError, match="ours is wrong"):
        rows.contenders({"ours": wrong}, Problem("softmax", 19, 768), False, "cpu")


def test_only_our_ops_are_counted():
    x = torch.randn(19, 768).bfloat16()
    assert rows.count_row_ops(lambda: torch.ops.tilescale.softmax(x)) == 1
    assert rows.count_row_ops(lambda: x.softmax(-1)) == 0
