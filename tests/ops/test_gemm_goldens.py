"""The CUDA of some GEMM kernels. Each is also checked for its result and for ptxas's report."""

from dataclasses import replace
from pathlib import Path

import expecttest
import pytest
import torch

from torch_tilescale.lowering import pipeline
from torch_tilescale.ops.gemm import kernels
from torch_tilescale.ops.gemm.problem import Problem, Variant

PROBLEMS = {
    "together": Problem(Variant("bfloat16", False, True, "none", True), 1, 8192, 8192, 8192),
    "in_turns": Problem(Variant("bfloat16", False, True, "row", True), 1, 16384, 3072, 768),
    "one_wave": Problem(Variant("float16", True, False, "none", True), 1, 1024, 1024, 1024),
    "odd_width": Problem(Variant("bfloat16", False, True, "none", False), 1, 8192, 50257, 768),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_source(name):
    spec = kernels.select(PROBLEMS[name]).spec
    schedule = "".join(f"// {line}\n" for line in repr(spec.schedule).splitlines())
    text, golden = f"{schedule}\n{spec.source}", Path(__file__).parent / "goldens" / f"{name}.cu"
    if expecttest.ACCEPT:
        golden.write_text(text)
    expecttest.assert_eq(golden.read_text(), text, msg="Run scripts/accept-goldens if intended.")


@pytest.mark.parametrize("name", PROBLEMS)
def test_ptxas_neither_spills_nor_serializes(name):
    cubin = kernels.select(PROBLEMS[name]).build()
    assert (cubin.spill_bytes, cubin.notices) == (0, ())


@pytest.mark.parametrize("name", PROBLEMS)
def test_result_with_ragged_edges_and_many_tiles_a_block(name, device):
    variant = PROBLEMS[name].variant
    batch, m, n, k = 2, 328, 520 if variant.aligned_output else 521, 200
    dtype = getattr(torch, variant.dtype)

    def stored(flipped, rows, columns):
        shape = (batch, columns, rows) if flipped else (batch, rows, columns)
        tensor = torch.randint(-4, 5, shape, device=device).to(dtype)
        return tensor, (tensor.mT if flipped else tensor).double()

    (a, left), (b, right) = stored(variant.transpose_a, m, k), stored(variant.transpose_b, k, n)
    bias = [torch.randint(-4, 5, (n,), device=device).to(dtype)] * (variant.bias == "row")
    c = torch.full((batch, m, n), torch.nan, dtype=dtype, device=device)
    kernels.select(PROBLEMS[name])(a, b, c, *bias)
    assert torch.equal(c, (left @ right + sum(bias)).to(dtype))


@pytest.mark.parametrize("name", PROBLEMS)
def test_ir_is_valid_after_every_pass(name):
    problem = PROBLEMS[name]
    member = kernels.choose(problem)
    program = kernels.family(problem.variant).analysed(member.program)
    program = replace(program, schedule=member.candidate.schedule)
    lowered = pipeline.run(program, pipeline.SCHEDULING, validating=True)
    assert pipeline.emit(lowered).source == kernels.select(problem).spec.source


@pytest.mark.parametrize("bias", ["row", "strided"])
@pytest.mark.parametrize("aligned", [True, False])
def test_a_heavy_epilogue_gets_a_schedule_that_does_not_spill(bias, aligned):
    problem = Problem(Variant("float16", False, True, bias, aligned), 1, 16384, 3072, 768)
    cubin = kernels.select(problem).build()
    assert (cubin.spill_bytes, cubin.notices) == (0, ())
