"""Grouped, fp8 and TF32 products through torch.compile."""

import torch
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
    assert "timed" in left.reason
    (left,) = explain(experts, x.view(2, 48, 72), w, None).declined
    assert "write it as bmm" in left.reason
