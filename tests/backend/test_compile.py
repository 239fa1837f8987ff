"""The settings of torch.compile, and the devices that the backend leaves alone."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from benchmarks.checks import count_products
from torch_tilescale.backend import notices
from torch_tilescale.backend.policy import Policy

M, N, K = 40, 72, 48


def product(a, b):
    return a @ b


def test_one_dynamic_graph_serves_every_length(device, randn, assert_near):
    weight = randn(N, K, device=device, grad=True)

    def fn(x):
        return F.linear(x, weight)

    def step(fn, x, gradient):
        out = fn(x)
        return out, *torch.autograd.grad(out, (x, weight), gradient)

    compiled = torch.compile(fn, backend="tilescale", dynamic=True, fullgraph=True)
    for index, length in enumerate((17, 64, 131)):
        args = randn(2, length, K, device=device, grad=True), randn(2, length, N, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_near(step(compiled, *args), step(fn, *args))
    assert count_products(lambda: step(compiled, *args)) == (3, 0)


def test_a_size_that_depends_on_data(device, randn, check):
    def fn(a, b, keep):
        return a[keep] @ b

    a, b = randn(M, K, device=device), randn(K, N, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert check(fn, a, b, a[:, 0] > 0, fullgraph=True) == (1, 0)


def test_both_sides_of_a_graph_break_are_taken(device, randn, check):
    def fn(a, b):
        first = a @ b
        torch._dynamo.graph_break()
        return first @ b.T

    assert check(fn, randn(M, K, device=device), randn(K, N, device=device)) == (2, 0)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"mode": "reduce-overhead"}, "triton.cudagraphs"),
        ({"mode": "max-autotune"}, "max_autotune"),
        (
            {"options": {"force": True, "coordinate-descent-tuning": True}},
            "coordinate_descent_tuning",
        ),
    ],
)
def test_settings_and_the_users_own_pass_reach_inductor(settings, name, emulate, randn, check):
    seen = []

    def users_pass(graph):
        seen.append((getattr(torch._inductor.config, name), "aten.mm" in str(graph)))

    with torch._inductor.config.patch(post_grad_custom_pre_pass=users_pass):
        assert check(product, randn(M, K), randn(K, N), **settings) == (1, 0)
    assert seen == [(True, True)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"force": "yes"}}, "The option force is 'yes'; it must be True or False"),
        ({"options": {"forse": True}}, "Unexpected optimization option forse"),
        ({"mode": "fastest"}, "Unrecognized mode=fastest"),
    ],
)
def test_bad_settings_are_named(settings, message, randn):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(product, backend="tilescale", **settings)(randn(M, K), randn(K, N))


def test_emulate_implies_force_and_refuses_other_values(monkeypatch):
    assert Policy.from_options(None, {}) == (Policy(), {})
    monkeypatch.setenv("TILESCALE_EMULATE", "1")
    assert Policy.from_options(None, {"debug": True}) == (
        Policy(force=True, emulate=True),
        {"debug": True},
    )
    monkeypatch.setenv("TILESCALE_EMULATE", "off")
    with pytest.raises(ValueError, match="TILESCALE_EMULATE is 'off'; it must be 0 or 1"):
        Policy.from_options(None, {})


def test_cpu_graphs_are_left_with_one_notice(randn, check, caplog, monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    with caplog.at_level(logging.WARNING, notices.__name__):
        assert check(product, randn(M, K), randn(K, N)) == (0, 1)
        assert check(product, randn(N, K), randn(K, N), options={"force": True}) == (0, 1)
    assert [r.getMessage() for r in caplog.records if r.name == notices.__name__] == [
        "TileScale leaves a graph to Inductor: the tensors are on cpu, and the kernels need a "
        "Hopper GPU (TILESCALE_EMULATE=1 runs them on the emulator)."
    ]


@pytest.mark.parametrize(
    ("capability", "taken"), [((8, 0), False), ((9, 0), True), ((10, 0), False)]
)
def test_only_hopper_is_taken_even_by_force(capability, taken, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
    refusal = "the GPU is Some GPU, and TileScale has fast kernels for Hopper (sm_90) only"
    refusal += " (the option portable runs untuned ones)"
    policy = Policy(force=True, emulate=True, assume_hopper=True)
    assert policy.why_not_on(torch.device("cuda", 0)) == (None if taken else refusal)


@pytest.mark.gpu
def test_cuda_graphs_replay_forward_and_backward_on_new_data(randn, assert_near):
    first, second = (
        randn(512, 256, device="cuda", grad=True),
        randn(256, 512, device="cuda", grad=True),
    )

    def mlp(x):
        return F.linear(F.silu(F.linear(x, first)), second)

    def step(fn, x, gradient):
        torch.compiler.cudagraph_mark_step_begin()
        out = fn(x)
        return [
            t.detach().clone() for t in (out, *torch.autograd.grad(out, (first, second), gradient))
        ]

    counters.clear()
    compiled = torch.compile(mlp, backend="tilescale", mode="reduce-overhead", fullgraph=True)
    for index in range(5):
        args = randn(384, 256, device="cuda"), randn(384, 256, device="cuda")
        if index == 0:
            results, code = run_and_get_code(step, compiled, *args)
        else:
            results = step(compiled, *args)
        assert_near(results, step(mlp, *args))
    assert [text.count("_gemm_out.default(") for text in code] == [1, 2]
    assert all("_fused_gemm.default(" in text for text in code)  # SiLU, and its gradient.
    assert not counters["inductor"]["cudagraph_skips"]
    # A replay launches the kernels without calling any op.
    assert count_products(lambda: step(compiled, *args)) == (0, 0)
