"""Grouped, fp8 and TF32 products through torch.compile."""

from functools import partial

import pytest
import torch
from torch.nn.functional import ScalingType
from torch.profiler import ProfilerActivity, profile

from torch_tilescale import explain


def forced(fn, **settings):
    return torch.compile(fn, backend="tilescale", options={"force": True}, **settings)


def calls_of(op, call):
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        call()
    mine = [event for event in trace.events() if event.name == f"tilescale::{op}"]
    return sum(not e.cpu_parent or e.cpu_parent.name != e.name for e in mine)


def experts(x, w, offs):
    return torch._grouped_mm(x, w.mT, offs)


def test_experts_forward_and_backward(device, randn, assert_near):
    x, w = randn(96, 72, device=device, grad=True), randn(3, 136, 72, device=device, grad=True)
    offs = torch.tensor([30, 30, 96], dtype=torch.int32, device=device)
    grad, compiled = randn(96, 136, device=device), forced(experts)

    def step(fn):
        result = fn(x, w, offs)
        return result, *torch.autograd.grad(result, (x, w), grad)

    assert_near(step(compiled), step(experts))
    assert calls_of("grouped_gemm", lambda: step(compiled)) == 3


def test_experts_with_a_changing_count_of_tokens(device, randn, assert_near):
    w, compiled = randn(2, 136, 72, device=device), forced(experts)
    for tokens in (40, 56, 72):
        offs = torch.tensor([7, tokens], dtype=torch.int32, device=device)
        x = randn(tokens, 72, device=device)
        assert_near(compiled(x, w, offs), experts(x, w, offs))
    assert calls_of("grouped_gemm", lambda: compiled(x, w, offs)) == 1


def test_small_experts_and_batches_are_left(randn):
    x, w, offs = randn(96, 72), randn(2, 136, 72), torch.tensor([7, 96], dtype=torch.int32)
    (left,) = explain(experts, x, w, offs).declined
    assert "not measured to be faster" in left.reason
    (left,) = explain(experts, x.view(2, 48, 72), w, None).declined
    assert "write it as bmm" in left.reason


@pytest.mark.parametrize("tokens, taken", [(8, 1), (200, 0), (512, 1)])
def test_experts_are_taken_where_they_are_faster(randn, tokens, taken):
    offs = torch.tensor([7, tokens], dtype=torch.int32)
    report = explain(experts, randn(tokens, 64), randn(2, 1024, 64), offs)
    assert (len(report.kernels), len(report.declined)) == (taken, 1 - taken)


@pytest.mark.parametrize("tokens, taken", [(1, 1), (16, 1), (512, 0)])
def test_fp8_is_taken_for_decoding(tokens, taken):
    def layer(x, w, of_x, of_w):
        return torch._scaled_mm(x, w.T, of_x, of_w, out_dtype=torch.bfloat16)

    x, w = fp8(tokens, 64, "cpu"), fp8(4096, 64, "cpu")
    report = explain(layer, x, w, torch.ones(tokens, 1), torch.ones(1, 4096))
    assert (len(report.kernels), len(report.declined)) == (taken, 1 - taken)


def fp8(lines, k, device):
    return torch.randn(lines, k, device=device).to(torch.float8_e4m3fn)


def scales(*shape, device):
    """With the first dimension innermost, as cuBLAS needs."""
    return (torch.rand(shape[::-1], device=device) + 0.5).T


@pytest.mark.parametrize("by_rows", [False, True])
def test_scaled_mm(device, by_rows, randn, assert_near):
    def layer(x, w, of_x, of_w, bias):
        x = x.to(torch.float8_e4m3fn)
        return torch._scaled_mm(x, w.T, of_x, of_w, bias, out_dtype=torch.bfloat16).relu()

    shapes = [(48, 1), (1, 80)] if by_rows else [(), ()]
    of_x, of_w = (torch.rand(shape, device=device) + 0.5 for shape in shapes)
    args = randn(48, 160, device=device), fp8(80, 160, device), of_x, of_w, randn(80, device=device)
    compiled = forced(layer)
    x, w, _, _, bias = args  # Not every torch has scales for rows on the CPU.
    exact = (x.to(w.dtype).float() @ w.float().T * of_x * of_w + bias).relu()
    assert_near(compiled(*args), exact.bfloat16())
    assert calls_of("scaled_gemm", lambda: compiled(*args)) == 1


@pytest.mark.parametrize("squares_a, squares_b", [(False, True), (True, False), (False, False)])
def test_block_recipes(device, squares_a, squares_b, assert_near):
    def operand(squares):
        values, scale = (
            fp8(256, 512, device),
            scales(*(4, 2) if squares else (256, 4), device=device),
        )
        lines = scale.T.repeat_interleave(128, 0) if squares else scale
        recipe = ScalingType.BlockWise128x128 if squares else ScalingType.BlockWise1x128
        return values, scale, recipe, values.float() * lines.repeat_interleave(128, 1)

    (a, of_a, recipe_a, exact_a), (b, of_b, recipe_b, exact_b) = map(
        operand, (squares_a, squares_b)
    )

    def product(a, b, of_a, of_b):
        return torch.ops.aten._scaled_mm_v2(
            a, b.T, [of_a], [recipe_a.value], [], [of_b], [recipe_b.value], [], None, torch.bfloat16
        )

    compiled = forced(product)
    assert_near(compiled(a, b, of_a, of_b).float(), exact_a @ exact_b.T)
    assert calls_of("_block_scaled_gemm", lambda: compiled(a, b, of_a, of_b)) == 1
    if device == "cuda":
        assert_near(compiled(a, b, of_a, of_b), product(a, b, of_a, of_b))


def test_a_result_in_fp8_is_left():
    a, one = fp8(16, 16, "cpu"), torch.ones(())
    (left,) = explain(lambda a: torch._scaled_mm(a, a.T, one, one), a).declined
    assert left.reason.startswith("out_dtype is torch.float8_e4m3fn")


def test_fp32_is_taken_only_while_torch_allows_tf32(device, assert_near, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    layer = torch.nn.Linear(40, 24, device=device)
    x, compiled = torch.randn(50, 40, device=device, requires_grad=True), forced(layer)

    def step(fn):
        result = fn(x)
        return result, *torch.autograd.grad(result, (x, *layer.parameters()), result.detach())

    exact = step(layer)
    for precision, calls, tolerance in (
        ("ieee", 0, 2**-18),
        ("tf32", 3, 2**-9),
        ("ieee", 0, 2**-18),
    ):
        matmul.fp32_precision = precision
        assert_near(step(compiled), exact, tolerance)
        assert calls_of("tf32_gemm", lambda: step(compiled)) == calls
