import functools
from dataclasses import replace

import pytest
import torch
from expecttest import assert_expected_inline

import torch_tilescale
import torch_tilescale.language as T
from examples import chained, dequantize, matmul, shared_operand
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.passes.choose import list_options
from torch_tilescale.lowering.schedule.ranking import Ranker
from torch_tilescale.lowering.schedule.verify import verify

LARGE = {
    matmul: (16384, 3072, 768),
    shared_operand: (8192, 8192, 2048),
    dequantize: (8192, 4096, 4096),
    chained: (65536, 4096, 128),
}
SMALL = (300, 392, 128)
each_example = pytest.mark.parametrize("example", LARGE, ids=lambda module: module.__name__)


def options_of(program):
    return list_options(pipeline.run(program, pipeline.ANALYSES))


@functools.cache
def ranked(example):
    ranker = Ranker(options_of(example.program(*LARGE[example])))
    return [candidate for _, candidate in ranker.rank({})]


def check(example, schedule, device):
    inputs = example.inputs(*SMALL, device)
    expected = example.reference(*(x.double() if x.is_floating_point() else x for x in inputs))
    kernel = torch_tilescale.compile(example.program(*SMALL), out_idx=-1, schedule=schedule)
    error = (kernel(*inputs) - expected).abs().max()
    assert error <= 2 * (example.reference(*inputs) - expected).abs().max()


def test_first_choices():
    assert_expected_inline(
        "".join(f"{example.__name__}: {ranked(example)[0].summary}\n" for example in LARGE),
        """\
examples.matmul: producer and 2 teams of 1 warpgroup on alternate tiles, depth 5, store depth 1, cluster of 2 along axis 0
examples.shared_operand: producer and 2 warpgroups, depth 4, store depth 2, cluster of 2 along axis 0
examples.dequantize: producer and 2 warpgroups, in turns, depth 4, store depth 4, cluster of 2 along axis 0
examples.chained: producer and 2 warpgroups, in turns, stage offsets, depth 2, store depth 2, cluster of 2 along axis 0
""",
    )


def test_chained_gemms_overlap_the_work_between_them():
    loop = ranked(chained)[0].schedule.scopes[1]
    assert_expected_inline(
        "".join(f"{entry!r}\n" for entry in loop.bodies["consumer"]),
        """\
T.WSSync.consumer_wait('us')
T.WSTurn.take()
'gemm_hidden'
T.WSSync.consumer_wait('ds', stage=1)
T.WSOpRef('gemm_acc', stage=1)
T.WSTurn.give()
T.WSSync.consumer_release('us')
'compute_hidden'
T.WSSync.consumer_release('ds', stage=1)
'copy_rounded'
""",
    )


@each_example
def test_first_choice_is_right_and_builds_cleanly(example, device):
    check(example, ranked(example)[0].schedule, device)
    kernel = torch_tilescale.compile(example.program(*LARGE[example]))
    assert kernel.schedule == ranked(example)[0].schedule
    cubin = kernel._current.build()
    assert (cubin.spill_bytes, cubin.notices) == (0, ())


@each_example
def test_every_kind_of_candidate_is_right(example, device):
    kinds = {c.summary.split(", depth")[0]: c.schedule for c in reversed(ranked(example))}
    assert any("not specialized" in kind for kind in kinds)
    for schedule in kinds.values():
        check(example, schedule, device)


@each_example
def test_every_candidate_passes_the_verifier(example):
    options = options_of(example.program(*LARGE[example]))
    for candidate in options.candidates:
        assert verify(options.outline, candidate.schedule).schedule is candidate.schedule


def test_teams_are_chosen_where_they_hide_a_store_and_not_for_one_wave():
    def teams(*sizes):
        return torch_tilescale.compile(matmul.program(*sizes)).schedule.roles[-1].teams

    assert (teams(32768, 1536, 512), teams(1024, 1536, 512)) == (2, 1)


def test_names_do_not_matter():
    program = matmul.program(*LARGE[matmul])
    summaries = [c.summary for c in options_of(program).candidates]
    assert [c.summary for c in options_of(replace(program, name="x")).candidates] == summaries


def test_says_why_a_draft_does_not_fit():
    rejected = options_of(matmul.program(*LARGE[matmul], tile_n=256)).rejected
    reasons = {draft.summary: draft.reason for draft in rejected}
    assert "280 registers" in reasons["producer and 2 teams of 1 warpgroup on alternate tiles"]


def test_a_program_that_fits_no_schedule_gets_the_plainest_one_s_error():
    with pytest.raises(torch_tilescale.ResourceError, match=r"shared memory(?s:.*)matmul\.py"):
        torch_tilescale.compile(matmul.program(512, 512, 2048, 128, 128, 1024))


def looped(stages):
    @T.prim_func
    def total(x: T.Tensor((8, 64, 64), T.float32), out: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            tile, sums = T.alloc_shared((64, 64), T.float32), T.alloc_fragment((64, 64), T.float32)
            T.clear(sums)
            for k in T.Pipelined(8, num_stages=stages):
                T.copy(x[k, 0, 0], tile)
                for i, j in T.Parallel(64, 64):
                    sums[i, j] += tile[i, j]
            T.copy(sums, out)

    return total


@pytest.mark.parametrize("stages", [0, 1, 3])
def test_num_stages_caps_the_depth(stages, device):
    kernel = torch_tilescale.compile(looped(stages), out_idx=-1)
    depths = {p.depth for c in options_of(looped(stages)).candidates for p in c.schedule.pipelines}
    assert depths == ({stages} if stages else set())
    x = torch.randint(-9, 9, (8, 64, 64), device=device).float()
    assert torch.equal(kernel(x), x.sum(0))


def test_a_producer_repeats_the_scalar_work_behind_its_addresses(device):
    @T.prim_func
    def gather(
        rows: T.Tensor(5, T.int32),
        x: T.Tensor((16, 64, 64), T.float16),
        out: T.Tensor((64, 64), T.float32),
    ):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            T.clear(acc)
            for k in T.Pipelined(5):
                row = rows[k]
                if row >= 0:
                    T.copy(x[row, 0, 0], tile)
                    T.gemm(tile, tile, acc)
            T.copy(acc, out)

    rows = torch.tensor([3, -1, 15, 3, -1], dtype=torch.int32, device=device)
    x = torch.randint(-3, 4, (16, 64, 64), device=device).half()
    candidates = {c.summary.split(", depth")[0]: c for c in options_of(gather).candidates}
    assert "producer and 1 warpgroup" in candidates
    for candidate in candidates.values():
        kernel = torch_tilescale.compile(gather, out_idx=-1, schedule=candidate.schedule)
        assert torch.equal(kernel(rows, x), sum(x[r].float() @ x[r].float() for r in (3, 15, 3)))


def test_a_tile_that_is_read_before_its_load_is_not_pipelined(device):
    @T.prim_func
    def previous(x: T.Tensor((8, 128), T.float32), out: T.Tensor((8, 128), T.float32)):
        with T.Kernel(1):
            tile = T.alloc_shared(128, T.float32)
            T.fill(tile, 7)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(tile, out[k, 0])
                T.copy(x[k, 0], tile)

    kernel, x = torch_tilescale.compile(previous, out_idx=-1), torch.randn(8, 128, device=device)
    assert not kernel.schedule.pipelines
    assert torch.equal(kernel(x), torch.cat([torch.full_like(x[:1], 7), x[:-1]]))


def test_specialization_can_be_turned_off():
    off = {torch_tilescale.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True}
    schedule = torch_tilescale.compile(matmul.program(*LARGE[matmul]), pass_configs=off).schedule
    assert len(schedule.roles) == 1 and schedule.pipelines[0].depth > 2


def test_a_tile_that_the_threads_change_is_not_read_in_turns(device):
    @T.prim_func
    def rectified(x: T.Tensor((128, 256), T.float16), out: T.Tensor((128, 128), T.float32)):
        with T.Kernel(1):
            a, b = T.alloc_shared((128, 64), T.float16), T.alloc_shared((128, 64), T.float16)
            acc = T.alloc_fragment((128, 128), T.float32)
            T.clear(acc)
            for k in T.Pipelined(4):
                T.copy(x[0, k * 64], a)
                T.copy(x[0, k * 64], b)
                for i, j in T.Parallel(128, 64):
                    a[i, j] = T.max(a[i, j], 0)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, out)

    assert not any("in turns" in c.summary for c in options_of(rectified).candidates)
    x = torch.randint(-3, 4, (128, 256), device=device).half()
    assert torch.equal(
        torch_tilescale.compile(rectified, out_idx=1)(x), x.relu().float() @ x.float().T
    )


def test_loops_that_reuse_a_tile_share_its_pipeline(device):
    @T.prim_func
    def twice(x: T.Tensor((8, 64, 64), T.float16), out: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            T.clear(acc)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(x[k, 0, 0], tile)
                T.gemm(tile, tile, acc)
            for k in T.Pipelined(3, num_stages=3):
                T.copy(x[5 + k, 0, 0], tile)
                T.gemm(tile, tile, acc, transpose_B=True)
            T.copy(acc, out)

    x = torch.randint(-3, 4, (8, 64, 64), device=device).float()
    expected = (x[:5] @ x[:5]).sum(0) + (x[5:] @ x[5:].mT).sum(0)
    for candidate in {
        c.summary.split(", depth")[0]: c for c in options_of(twice).candidates
    }.values():
        assert [(p.name, p.depth) for p in candidate.schedule.pipelines] == [("tile", 3)]
        kernel = torch_tilescale.compile(twice, out_idx=1, schedule=candidate.schedule)
        assert torch.equal(kernel(x.half()), expected)


def test_says_why_a_load_has_no_pipeline():
    reasons = {draft.summary: draft.reason for draft in options_of(looped(0)).rejected}
    assert "num_stages=0" in reasons["a pipeline for tile"]
