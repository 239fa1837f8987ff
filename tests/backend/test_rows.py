"""Softmaxes, norms, losses and plain reductions over rows."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.profiler import ProfilerActivity, profile

from torch_tilescale import explain

WIDTH = 40


def our_ops(call):
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        call()
    names = {event.name for event in trace.events()}
    return {name.removeprefix("tilescale::_") for name in names if name.startswith("tilescale::_")}


def with_gradients(fn, *args):
    results = fn(*args)
    results = results if isinstance(results, tuple) else (results,)
    total = sum((out.float().flatten() * ramp(out)).sum() for out in results)
    leaves = [arg for arg in args if arg.requires_grad]
    gradients = torch.autograd.grad(total, leaves, allow_unused=True)
    return *results, *(gradient for gradient in gradients if gradient is not None)


def ramp(like):
    return torch.arange(like.numel(), device=like.device).cos()


def llama_norm(x, y, w, t):
    wide = x.to(torch.float32)
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.1)).to(x.dtype)


def gemma_norm(x, y, w, t):
    wide = x.float()
    out = wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) / x.size(-1) + 1e-6)
    return (out * (1.0 + w.float())).type_as(x)


def t5_norm(x, y, w, t):
    variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
    return w * (x * torch.rsqrt(variance + 1e-6)).to(w.dtype)


def written_layer_norm(x, y, w, t):
    mean = x.mean(-1, keepdim=True)
    variance = ((x - mean) ** 2).mean(-1, keepdim=True)
    return w * ((x - mean) / torch.sqrt(variance + 1e-5)) + y[0, 0]


def layer_norm_by_var(x, y, w, t):
    return (x - x.mean(-1, True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5) ** -0.5


def residual_norm(x, y, w, t):
    total = x + y
    return llama_norm(total, y, w, t), total * 2


def written_softmax(x, y, w, t):
    powers = torch.exp(x - x.amax(-1, keepdim=True))
    return powers / powers.sum(-1, keepdim=True)


def shifted_loss(x, y, w, t):
    logits = x.float()[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, WIDTH), t[:, 1:].flatten(), ignore_index=3)


def smoothed_loss(x, y, w, t):
    logits = (x / 0.7).transpose(1, 2)
    return F.cross_entropy(logits, t, w.detach().abs(), reduction="none", label_smoothing=0.1)


def picked_less_total(x, y, w, t):
    return x.float().gather(-1, t[..., None]).squeeze(-1) - x.float().logsumexp(-1)


FORMS = {
    "softmax": [
        lambda x, y, w, t: F.softmax(x * 0.5, -1, dtype=torch.float32).to(x.dtype),
        lambda x, y, w, t: torch.special.log_softmax(x.float(), 2),
        lambda x, y, w, t: x - x.logsumexp(-1, keepdim=True),
        written_softmax,
    ],
    "norm": [
        *(llama_norm, gemma_norm, t5_norm, written_layer_norm, layer_norm_by_var, residual_norm),
        lambda x, y, w, t: F.rms_norm(x, (WIDTH,), w),
        lambda x, y, w, t: F.layer_norm(x, x.shape[1:], y[0], y[1]),
    ],
    "cross_entropy": [
        *(shifted_loss, smoothed_loss, picked_less_total),
        lambda x, y, w, t: F.nll_loss(x[0].log_softmax(1), t[0], reduction="sum"),
        lambda x, y, w, t: x.float().log_softmax(-1).gather(2, t.unsqueeze(2)),
    ],
    "reduce": [
        lambda x, y, w, t: x.float().sum(-1, keepdim=True),
        lambda x, y, w, t: torch.mean(x, dim=2),
        lambda x, y, w, t: x.amax(-1),
        lambda x, y, w, t: (x.float() / 2).logsumexp([-1]).to(x.dtype),
    ],
}


@pytest.fixture
def operands(randn):
    def operands(device="cpu", rows=6):
        x, y = (randn(2, rows, WIDTH, device=device, grad=True) for _ in range(2))
        target = torch.randint(WIDTH, (2, rows), device=device)
        return x, y, randn(WIDTH, device=device, grad=True), target

    return operands


@pytest.mark.parametrize(("op", "index"), [(op, i) for op in FORMS for i in range(len(FORMS[op]))])
def test_each_form_is_one_op(op, index, device, operands, rewritten, assert_near):
    fn, args = FORMS[op][index], operands(device)
    compiled = rewritten(fn, device)
    assert_near(with_gradients(compiled, *args), with_gradients(fn, *args), tolerance=2**-5)
    assert our_ops(lambda: compiled(*args)) == {op}


def not_a_norm(x, y, w, t):
    return x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)


def unbiased(x, y, w, t):
    return (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()


def overwritten(x, y, w, t):
    x = x.clone()
    factor = torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6)
    return x.add_(y) * factor


def frozen_statistics(x, y, w, t):
    with torch.no_grad():
        factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * factor


def edited_later(x, y, w, t):
    hidden = x * 1
    hidden += llama_norm(hidden, y, w, t)
    return hidden


@pytest.mark.parametrize("fn", [not_a_norm, unbiased, overwritten, frozen_statistics, edited_later])
def test_what_only_resembles_a_norm_keeps_its_meaning(fn, operands, rewritten, assert_near):
    args, compiled = operands(), rewritten(fn, "cpu")
    assert_near(with_gradients(compiled, *args), with_gradients(fn, *args))
    assert "norm" not in our_ops(lambda: compiled(*args))


def hooked_residual(x, y, w, t):
    total = x + y
    hidden = F.rms_norm(total, (WIDTH,))
    total.register_hook(lambda grad: grad * 3)
    return hidden + total


def hooked_logits(x, y, w, t):
    logits = x[0].float()
    loss = F.cross_entropy(logits, t[0])
    logits.register_hook(lambda grad: grad * 3)
    return loss


def gradient_of_scaled(x, y, w, t):
    scaled = x * 2
    return torch.autograd.grad(scaled.logsumexp(-1).sum(), scaled)[0] + y


def second_derivative(x, y, w, t):
    (first,) = torch.autograd.grad((x * y).softmax(-1).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0] + w


def tangent(x, y, w, t):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), y.detach())
        return forward_ad.unpack_dual(dual.softmax(-1)).tangent + w


def idle_cast_without_gradients(x, y, w, t):
    weights = x.softmax(-1)
    with torch.no_grad():
        weights = weights.to(x.dtype)
    return weights * y


def scaled_without_gradients(x, y, w, t):
    hidden = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    with torch.no_grad():
        hidden.mul_(w)
    return hidden * y


def viewed_without_gradients(x, y, w, t):
    with torch.no_grad():
        logits = x.view(-1, WIDTH)
    return F.cross_entropy(logits, t.view(-1)) + x.sum() * 0.01


def detached_later(x, y, w, t):
    hidden = F.rms_norm(x, (WIDTH,))
    total = hidden + y
    return total + hidden.detach_()


def squared_in_an_alias(x, y, w, t):
    wide = x.detach().float()
    variance = wide.contiguous().pow_(2).mean(-1, keepdim=True)
    return wide * torch.rsqrt(variance + 1e-6) + y


def squeezed_later(x, y, w, t):
    rows = x.detach()[None].clone()
    total = rows.sum(2)
    rows += 1
    rows.squeeze_(0)
    return total + w, rows


@pytest.mark.parametrize(
    "fn",
    [
        *(hooked_residual, hooked_logits, gradient_of_scaled, second_derivative, tangent),
        *(idle_cast_without_gradients, scaled_without_gradients, viewed_without_gradients),
        *(detached_later, squared_in_an_alias, squeezed_later),
    ],
)
def test_what_happens_beside_the_data_flow_is_kept(fn, operands, rewritten, assert_near):
    if fn in (hooked_residual, hooked_logits) and torch.__version__ < "2.13":
        pytest.skip("a hook on an intermediate result breaks the graph")
    args = operands()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        actual = with_gradients(rewritten(fn, "cpu"), *args)
    assert_near(actual, with_gradients(fn, *args))


def test_a_tensor_like_the_result_has_its_strides(operands, rewritten):
    def fn(x, y, w, t):
        hidden = t5_norm(x.transpose(0, 1), y, w, t)
        return hidden.reshape(-1), torch.ones_like(hidden)

    args = operands()
    assert rewritten(fn, "cpu")(*args)[1].stride() == fn(*args)[1].stride()


def test_any_int64_can_be_ignored(operands, rewritten, assert_near):
    def fn(x, y, w, t):
        return F.cross_entropy(x[0], t[0], ignore_index=2**63 - 1)

    args, compiled = operands(), rewritten(fn, "cpu")
    args[3][0, 1] = 2**63 - 1
    assert_near(compiled(*args), fn(*args))
    assert our_ops(lambda: compiled(*args)) == {"cross_entropy"}


def test_one_graph_serves_every_length(device, operands, assert_near):
    def fn(x, y, w, t):
        hidden, total = residual_norm(x, y, w, t)
        return shifted_loss(hidden, y, w, t), F.layer_norm(total, w.shape, eps=eps)

    eps = 0.2
    compiled = torch.compile(fn, backend="tilescale", dynamic=True, options={"force": True})
    with_gradients(compiled, *operands(device))
    args = operands(device, rows=9)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(with_gradients(compiled, *args), with_gradients(fn, *args), tolerance=2**-5)
        ran = our_ops(lambda: with_gradients(compiled, *args))
    # The gradient of shifted logits is padded, which Inductor fuses with computing it.
    assert ran == {"norm", "norm_backward", "cross_entropy"}


@pytest.mark.parametrize("returns_logits", [False, True])
def test_the_gradient_of_a_loss_fuses_with_another(returns_logits, device, operands, assert_near):
    def fn(x, y, w, t):
        logits, classes = x.flatten(0, 1).float() / 0.7, t.flatten()
        loss = F.cross_entropy(logits, classes, w.detach().float().abs(), **options)
        return (loss * 100, x * 0.1) if returns_logits else loss

    args = operands(device)
    options = {"ignore_index": int(args[3][0, 0]), "label_smoothing": 0.2}
    compiled = torch.compile(fn, backend="tilescale", options={"force": True})
    assert_near(with_gradients(compiled, *args), with_gradients(fn, *args))
    ran = our_ops(lambda: with_gradients(compiled, *args))
    assert ran == {"cross_entropy"} | (set() if returns_logits else {"cross_entropy_backward"})


def large(rows=512, width=50257):
    return torch.empty(rows, width, dtype=torch.bfloat16)


def test_the_loss_reads_the_logits_as_they_are():
    target = torch.zeros(512, dtype=torch.int64)
    report = explain(lambda x: F.cross_entropy(x.float(), target), large().requires_grad_())
    assert [(kernel.op, kernel.summary) for kernel in report.kernels] == [
        ("cross_entropy", "cross_entropy bf16 512×50257")
    ]
    assert not report.declined


LEFT = {
    "already at memory speed": (lambda x: F.rms_norm(x, (768,)), large(65536, 768)),
    "reads each row once": (lambda x: x.sum(-1), large()),
    "would save no time": (lambda x: x.softmax(-1), large(2)),
    "not over the last dimension": (lambda x: x.softmax(0), large()),
    "not adjacent": (lambda x: x.softmax(-1), large(50257, 512).T),
    "work before it": (lambda x: x.sin().softmax(-1), large()),
    "work after it": (lambda x: x.softmax(-1).argmax(-1), large()),
    "adds other gradients": (lambda x: (x.softmax(-1), x.sin()), large().requires_grad_()),
    "are probabilities": (lambda x: F.cross_entropy(x, x), large()),
    "must be bfloat16": (lambda x: x.softmax(-1), large(2).double()),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_has_a_reason(reason, reasons):
    (given,) = reasons(*LEFT[reason])
    assert reason in given


def test_long_rows_between_products_are_taken(reasons):
    def fn(x, w):
        return F.linear(x, w).view(2, 256, -1).log_softmax(-1)

    assert reasons(fn, large(512, 64), large(50257, 64)) == []


def test_a_maximum_of_values_that_backward_computes_again(device, randn, assert_near):
    """Unrounded there, none of them equals the maximum that forward found."""

    def fn(x, y):
        return (x * y).float().amax(-1)

    x, y = (randn(3, WIDTH, device=device, grad=True) for _ in range(2))
    compiled = torch.compile(fn, backend="tilescale", options={"force": True})
    assert_near(with_gradients(compiled, x, y), with_gradients(fn, x, y))
    assert our_ops(lambda: compiled(x, y)) == {"reduce"}
