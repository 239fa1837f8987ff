import pytest
import torch
from expecttest import assert_expected_inline

import torch_tilescale
import torch_tilescale.language as T
from tests.lowering.schedule import scheduled_programs as programs
from tests.lowering.schedule import written_schedules as written
from tests.lowering.schedule.scheduled_programs import named
from tests.lowering.schedule.written_schedules import ROOT, fill, plain, role, use
from torch_tilescale.lowering.errors import ResourceError
from torch_tilescale.lowering.passes.outline import outline_of
from torch_tilescale.lowering.passes.resources import fit_resources


def refusal(schedule, rows=64):
    with pytest.raises(ResourceError) as caught:
        written.compiled(programs.gemm(rows=rows), schedule)
    error = caught.value
    assert error.locations and all("tests" in where.file for where in error.locations)
    return f"{error.problem}\n{error.details}"


def test_the_outline_lists_what_each_operation_touches():
    program = written.after(fit_resources, *written.case("while"))
    lines = [
        f"{node.id}: {node.kind} {[*node.reads]} -> {[*node.writes]}, "
        f"overwrites {[*node.overwrites]}, steered by {[*node.control]}, axes {[*node.axes]}"
        for operation in outline_of(program).root.body
        for node in operation.walk()
    ]
    assert_expected_inline(
        "\n".join(lines),
        """\
start: scalar [] -> ['i'], overwrites ['i'], steered by [], axes []
zero: tile [] -> ['acc'], overwrites ['acc'], steered by [], axes []
k: while ['A', 'B', 'a', 'acc', 'b', 'i', 'k'] -> ['a', 'acc', 'b', 'i', 'k'], overwrites [], steered by ['i'], axes []
hold: scalar ['i'] -> ['k'], overwrites ['k'], steered by [], axes []
next: scalar ['i'] -> ['i'], overwrites [], steered by [], axes []
a: tma_load ['A', 'k'] -> ['a'], overwrites ['a'], steered by [], axes [0]
b: tma_load ['B', 'k'] -> ['b'], overwrites ['b'], steered by [], axes [1]
mma: gemm ['a', 'acc', 'b', 'k'] -> ['acc'], overwrites [], steered by ['k'], axes []
out: tile ['acc'] -> ['C'], overwrites [], steered by [], axes [0, 1]""",
    )


def test_shared_memory_is_packed_by_alignment():
    program = written.after(fit_resources, *written.case("chained"))
    lines = [f"{block.offset:6} +{block.size:<6} {block.name}" for block in program.shared]
    assert_expected_inline(
        "\n".join(lines),
        """\
     0 +12288  b
 12288 +4096   a
 16384 +4096   key
 20480 +24     b.empty
 20504 +24     b.full
 20528 +16     key.empty
 20544 +16     key.full
 20560 +8      a.empty
 20568 +8      a.full""",
    )


def test_too_much_shared_memory():
    assert_expected_inline(
        refusal(plain(depth=29)),
        """\
The kernel needs 238,032 bytes of shared memory; an H100 block has 232,448.
  a: 29 x 4,096 bytes = 118,784
  b: 29 x 4,096 bytes = 118,784
  ab.empty: 29 x 8 bytes = 232
  ab.full: 29 x 8 bytes = 232

Use shallower pipelines or smaller tiles.""",
    )


def test_more_registers_than_the_block_holds():
    roles = [role("feed", 0, 1, max_nreg=40), role("math", 4, 12, max_nreg=240)]
    assert_expected_inline(
        refusal(plain(roles=roles), rows=128),
        """\
The roles ask for 66,560 registers; the block has 64,512, and a warpgroup would wait for the rest for ever.
  asked: 128 x (40 + 240 + 240)
  held:  128 x 3 x 168""",
    )


def test_more_registers_than_the_role_asks_for():
    roles = [role("feed", 0, 1), role("math", 4, 8, max_nreg=64)]
    assert_expected_inline(
        refusal(plain(roles=roles), rows=128),
        """\
Role 'math' needs 88 registers a thread, and has 64.
  acc: 64
  addresses and counters: 24

Give the role more warps or a larger max_nreg, or use smaller fragments.""",
    )


def test_too_many_named_barriers():
    roles = [role("math", 0, 28, teams=7), role("feed", 28, 30), role("spare", 30, 32)]
    root = {**written.TEAM_ROOT, "feed": ["zero", "k"], "spare": ["zero"]}
    text = refusal(plain(root=root, roles=roles, grid=written.PERSISTENT))
    assert_expected_inline(
        text,
        """\
The schedule needs 17 named barriers; a block has 16.
  the whole block: 1
  'math', for its syncs: 7
  'math', for its turns: 7
  'feed', for its syncs: 1
  'spare', for its syncs: 1""",
    )


def test_a_finished_ring_lends_its_space(device, monkeypatch):
    n, tile = T.dynamic("n"), (64, 256)

    @T.prim_func
    def program(X: T.Tensor((n, *tile), "float32"), Y: T.Tensor(tile, "float32")):
        with T.Kernel(1):
            ring, last = T.alloc_shared(tile, "float32"), T.alloc_shared(tile, "float32")
            total = T.alloc_fragment(tile, "float32")
            T.clear(total, annotations=named("zero"))
            for k in T.serial(n, annotations=named("k")):
                T.copy(X[k, 0, 0], ring, annotations=named("load"))
                for i, j in T.Parallel(*tile, annotations=named("add")):
                    total[i, j] += ring[63 - i, j]
            T.copy(total, last, annotations=named("stage"))
            T.copy(last, Y, annotations=named("out"))

    scopes = {
        ROOT: {"feed": ["k"], "math": ["zero", "k", "stage", "out"]},
        "k": {"feed": fill("ring", "load"), "math": use("ring", "add")},
    }
    schedule = written.schedule(scopes, {"ring": ("ring", 3)})
    placed = written.after(fit_resources, programs.Subject(program, None), schedule).shared
    assert {block.name for block in placed if block.offset == 0} == {"ring", "last"}
    kernel = torch_tilescale.compile(program, out_idx=-1, schedule=schedule)
    for count in (0, 1, 4):
        monkeypatch.setenv("TILESCALE_EMULATOR_SEED", str(count))
        x = torch.randint(9, (count, *tile), device=device).float()
        assert torch.equal(kernel(x), x.sum(0).flip(0))
