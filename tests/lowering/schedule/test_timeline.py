import itertools
from dataclasses import replace

import pytest

from examples import matmul
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.machine import H100
from torch_tilescale.lowering.passes.choose import list_options
from torch_tilescale.lowering.schedule.ranking import Ranker
from torch_tilescale.lowering.schedule.resolve import resolve
from torch_tilescale.lowering.schedule.timeline import simulate

GEMM_CYCLES = 2 * 128 * 192 * 64 / H100.tensor_flops


@pytest.fixture(scope="module")
def options():
    return list_options(pipeline.run(matmul.program(128, 192, 64 * 40), pipeline.ANALYSES))


def find(options, text):
    return next(candidate for candidate in options.candidates if text in candidate.summary)


def cycles_a_tile(options, schedule, trips=12):
    ends = simulate(resolve(options.outline, schedule), {"loop_k": trips}, 5, H100).ends
    return (ends[4] - ends[2]) / 2


def test_teams_keep_the_tensor_cores_busy_through_a_store(options):
    teams, together = (
        find(options, text).schedule for text in ("tiles, depth 5", "and 2 warpgroups, depth 5")
    )
    assert cycles_a_tile(options, teams) == pytest.approx(12 * GEMM_CYCLES, rel=0.03)
    assert cycles_a_tile(options, together) > 1.05 * 12 * GEMM_CYCLES


def test_a_ring_too_shallow_for_the_latency_is_slower(options):
    deep = find(options, "and 2 warpgroups").schedule
    shallow = replace(deep, pipelines=[type(p)(p.name, p.buffers, 2) for p in deep.pipelines])
    assert cycles_a_tile(options, shallow) > 1.4 * cycles_a_tile(options, deep)


def test_a_unit_does_one_thing_at_a_time(options):
    bars = Ranker(options).bars(find(options, "2 teams"), {})
    assert {bar.lane for bar in bars} >= {"producer", "consumer 0", "consumer 1", "tensor cores"}
    for lane in {bar.lane for bar in bars}:
        mine = sorted((bar.start, bar.end) for bar in bars if bar.lane == lane)
        assert all(end <= start + 1e-6 for (_, end), (start, _) in itertools.pairwise(mine))


def test_extrapolation_agrees_with_a_whole_simulation(options):
    candidate = find(options, "and 2 warpgroups")
    whole = simulate(resolve(options.outline, candidate.schedule), {"loop_k": 40}, 1, H100).ends[0]
    pace = Ranker(options)._pace(candidate, {"loop_k": 40})
    assert pace.first == pytest.approx(whole, rel=0.03)
