"""Torch's own layers, which hide their attention inside one call."""

import pytest
import torch
from torch import nn

from benchmarks.checks import count_attention, count_products
from torch_tilescale import explain


def randomized(layer, device, dtype=torch.bfloat16):
    """Biases start as zeros and norms as ones, which would hide a mix-up."""
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.2 if parameter.dim() > 1 else 0.5)
    return layer.to(device, dtype)


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
@torch.no_grad()
def test_encoder_layers_in_inference(norm_first, activation, device, randn, assert_near):
    layer = nn.TransformerEncoderLayer(
        32, 2, 64, activation=activation, batch_first=True, norm_first=norm_first
    )
    model = randomized(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), device).eval()
    x = randn(2, 24, 32, device=device)
    compiled = torch.compile(model, backend="tilescale", fullgraph=True)
    assert_near(compiled(x), model(x), tolerance=2**-4)
    assert count_attention(lambda: compiled(x)).forward == 2
    assert count_products(lambda: compiled(x)) == (8, 0)


@pytest.mark.parametrize("case", ["causal", "cross", "narrow keys"])
def test_multi_head_attention_in_training(case, device, randn, assert_near):
    widths = {"kdim": 16, "vdim": 16} if case == "narrow keys" else {}
    layer = nn.MultiheadAttention(32, 2, batch_first=case == "causal", **widths)
    layer = randomized(layer, device, torch.float32)
    x = randn(8, 8, 32, device=device, dtype=torch.float32)
    k, v = randn(2, 24, 8, layer.kdim, device=device, dtype=torch.float32)
    mask = nn.Transformer.generate_square_subsequent_mask(8, device)

    def fn(x, k, v):
        with torch.autocast(device, torch.bfloat16):
            if case == "causal":
                return layer(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)[0]
            return layer(x, k, v, need_weights=False)[0]

    def step(fn):
        out = fn(x, k, v)
        return out, *torch.autograd.grad(out, list(layer.parameters()), x.bfloat16())

    compiled = torch.compile(fn, backend="tilescale", fullgraph=True)
    assert_near(step(compiled), step(fn), tolerance=2**-5)
    assert count_attention(lambda: step(compiled))[:2] == (1, 1)


def masks(case, device):
    """For 2 sequences of 24, and 2 heads. The second sequence hides all its keys in "no keys"."""
    later = torch.ones(24, 24, dtype=torch.bool, device=device).triu(1)
    lengths = torch.tensor([[17], [0 if case == "no keys" else 24]], device=device)
    padding = torch.arange(24, device=device) >= lengths
    bias = torch.randn(4, 24, 24, device=device).relu().bfloat16()
    return {
        "padding": (None, padding, False),
        "no keys": (None, padding, False),
        "causal": (later, None, True),
        "causal and padding": (later, padding, True),
        "bias for each head": (bias, None, False),
    }[case]


CASES = ["padding", "no keys", "causal", "causal and padding", "bias for each head"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["encoder", "attention", "unused weights"])
@torch.no_grad()
def test_masks_in_inference(kind, case, device, randn, rewritten):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    layer, x = randomized(layer, device).eval(), randn(2, 24, 32, device=device)
    mask, padding, is_causal = masks(case, device)

    def fn(x):
        if kind == "encoder":
            return layer(x, mask, padding, is_causal)
        return layer.self_attn(x, x, x, padding, kind != "attention", mask, True, is_causal)[0]

    compiled = rewritten(fn, device)
    # Under any compiler MultiheadAttention leaves its fast path, which differs where no key is seen.
    expected = torch.compile(fn, backend="eager")(x)
    torch.testing.assert_close(compiled(x), expected, rtol=0, atol=0.1, equal_nan=True)
    assert count_attention(lambda: compiled(x)).forward == 1


@pytest.mark.parametrize("case", CASES)
def test_masks_in_training(case, device, randn, rewritten, assert_near):
    layer = randomized(nn.MultiheadAttention(32, 2), device)
    x = randn(24, 2, 32, device=device, grad=True)
    mask, padding, is_causal = masks(case, device)

    def fn(x):
        return layer(x, x, x, padding, False, mask, is_causal=is_causal)[0]

    def step(fn):
        out = fn(x)
        return out, *torch.autograd.grad(out, [x, *layer.parameters()], x.detach())

    compiled = rewritten(fn, device)
    assert_near(step(compiled), step(fn), tolerance=2**-5)
    assert count_attention(lambda: step(compiled))[:2] == (1, 1)


def test_an_fp32_bias_keeps_its_precision(device, randn, rewritten, assert_near):
    layer, x = randomized(nn.MultiheadAttention(32, 2), device), randn(24, 2, 32, device=device)
    bias = (1000 + 0.3 * torch.arange(24.0, device=device)).repeat(24, 1)

    def fn(bias):
        return layer(x, x, x, attn_mask=bias, need_weights=False)[0]

    assert_near(rewritten(fn, device)(bias), fn((bias - 1000).bfloat16()), tolerance=2**-5)


def test_dropout_applies_only_in_training(device, randn, rewritten):
    layer = randomized(nn.MultiheadAttention(32, 2, dropout=0.5), device)
    x = randn(24, 2, 32, device=device)
    compiled = rewritten(lambda x: layer(x, x, x)[0], device)
    for training in (True, False):
        layer.train(training)
        assert torch.equal(compiled(x), compiled(x)) != training
        assert count_attention(lambda: compiled(x)).forward == 1


def test_the_products_of_a_masked_layer_are_taken(randn):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).bfloat16().eval()
    with torch.no_grad():
        report = explain(layer, randn(2, 24, 32), *masks("causal and padding", "cpu"))
    assert ["gemm" in kernel.op for kernel in report.kernels] == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("settings", "arguments", "reason"),
    [
        ({}, {"need_weights": True}, "the weights are used"),
        ({}, {"attn_mask": torch.zeros(8, 8).bfloat16().requires_grad_()}, "needs a gradient"),
        ({"add_bias_kv": True}, {}, "keys of its own"),
        ({"add_zero_attn": True}, {}, "keys of its own"),
    ],
)
def test_a_layer_that_stays_closed_has_a_reason(settings, arguments, reason, randn, reasons):
    layer, x = nn.MultiheadAttention(32, 2, **settings).bfloat16(), randn(8, 2, 32)
    (given,) = reasons(lambda x: layer(x, x, x, **{"need_weights": False, **arguments}), x)
    assert reason in given
