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
    assert count_attention(lambda: step(compiled)) == (1, 1, 0)


@pytest.mark.parametrize(
    ("settings", "arguments", "reason"),
    [
        ({}, {"need_weights": True}, "pass need_weights=False"),
        ({"dropout": 0.1}, {}, "has dropout"),
        ({}, {"attn_mask": torch.eye(8, dtype=torch.bool)}, "masks additive"),
        ({}, {"key_padding_mask": torch.eye(2, 8, dtype=torch.bool)}, "masks additive"),
        ({"add_bias_kv": True}, {}, "keys of its own"),
        ({"add_zero_attn": True}, {}, "keys of its own"),
    ],
)
@torch.no_grad()
def test_a_layer_that_stays_closed_has_a_reason(settings, arguments, reason, randn):
    layer, x = nn.MultiheadAttention(32, 2, **settings).bfloat16(), randn(8, 2, 32)
    report = explain(layer, x, x, x, **{"need_weights": False, **arguments})
    (declined,) = (entry for entry in report.declined if "Multihead" in entry.summary)
    assert reason in declined.reason
    assert all(kernel.op == "gemm" for kernel in report.kernels)
