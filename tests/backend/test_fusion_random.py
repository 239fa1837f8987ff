"""Seeded random graphs of GEMMs, views and pointwise operations, against eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tilescale.backend.fusion import nodes
from torch_tilescale.backend.fusion.fuse import fuse_products
from torch_tilescale.backend.policy import Policy
from torch_tilescale.ops.expression import terms, text

B, S, N = 2, 16, 16
SHAPES = [(B, S, N), (B, S, N), (N, N), (N, N), (2 * N, N), (N,), (B, S, 1), (), (S, N)]

UNARY = [
    torch.relu,
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    torch.clone,
    lambda x: 1 - x * 0.5,
    lambda x: x.clamp(-1, 1) ** 2,
    lambda x: torch.where(x > 0, x, x * 0.25),
    lambda x: x.float().neg().to(x.dtype),
    lambda x: x.reshape(B * S, 2, N // 2).abs().reshape(B, S, N),
    lambda x: x.mT,
    lambda x: x[:1].expand(B, S, N),
    lambda x: x - x.mean(-1, keepdim=True),
]
BINARY = [torch.add, torch.sub, torch.maximum, lambda x, y: x * y.tanh()]


def random_function(seed):
    def fn(*inputs):
        choices = random.Random(seed)
        values, (w0, w1, wide, row, *_) = list(inputs[:2]), inputs[2:]

        def recent():
            return values[-1 - min(int(choices.expovariate(0.7)), len(values) - 1)]

        for step in range(choices.randint(4, 12)):
            x, kind = recent(), choices.random() if step else 0
            if kind < 0.22:
                for _ in range(choices.choice([1, 1, 2, 3])):
                    values.append(
                        F.linear(x, choices.choice([w0, w1]), choices.choice([None, row]))
                    )
                if len(values) > 4 and choices.random() < 0.2:
                    values.append(torch.stack(values[-3:]).mean(0))
            elif kind < 0.3:
                values += F.linear(x, wide).chunk(2, dim=-1)
            elif kind < 0.35:
                values.append(x @ recent().tanh() / 4)
            elif kind < 0.6:
                values.append(choices.choice(UNARY)(x))
            elif kind < 0.96:
                other = recent() if choices.random() < 0.6 else choices.choice(inputs[5:])
                values.append(choices.choice(BINARY)(x, other))
            else:
                inputs[1].copy_(x.clone())
        return [values[-1], *choices.sample(values, 2)]

    return fn


def random_inputs(seed, device="cpu"):
    torch.manual_seed(seed)
    scales = [0.25 if 2 <= position <= 4 else 1 for position in range(len(SHAPES))]
    return [(torch.randn(s, device=device) * k).half() for s, k in zip(SHAPES, scales, strict=True)]


def outcome(fn, inputs):
    inputs = [tensor.clone() for tensor in inputs]
    return [*fn(*inputs), inputs[1]]


TORCH_NAMES = {"min": "minimum", "max": "maximum"}


def by_torch(a, b, inputs, epilogue, joined, timed):
    """What `_fused_gemm` means. With no kernel to build, many graphs can be tried."""
    given, values = [*(a.float() @ x.float() for x in b), *inputs], {}
    for term in terms.in_order(results := text.parse(epilogue)):
        args = [values[arg] for arg in term.args]
        if term.op == terms.INPUT:
            args = [given[term.literal]]
        elif term.op == terms.CONSTANT:
            args = [torch.tensor(term.literal)]
        elif term.op != "cast":
            args = [getattr(torch, TORCH_NAMES.get(term.op, term.op))(*args)]
        values[term] = args[0].to(getattr(torch, term.dtype))
    out = [values[term].expand(given[0].shape).contiguous() for term in results]
    return [torch.cat(out[:2], -1), *out[2:]] if joined else out


def test_rewritten_graphs_keep_their_meaning(assert_near):
    ops = torch.ops.tilescale
    stand_ins = {
        ops._fused_gemm.default: by_torch,
        ops._gemms.default: lambda a, b, bias, timed: list(
            map(F.linear, [a] * 4, map(torch.t, b), bias)
        ),
    }
    seen = []

    class WithoutKernels(fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target in stand_ins:
                seen.append((target, len(args[1]), args[-2] is True))
            return stand_ins.get(target, target)(*args, **kwargs)

    for seed in range(80):
        fn, inputs = random_function(seed), random_inputs(seed)
        module = make_fx(torch.func.functionalize(fn), tracing_mode="fake")(*inputs)
        module.graph.eliminate_dead_code()
        fuse_products(module.graph, Policy(force=True, emulate=True))
        module.graph.lint()
        assert_near(outcome(WithoutKernels(module).run, inputs), outcome(fn, inputs), 2**-8)
    fused = {(ops._fused_gemm.default, *how) for how in [(1, False), (2, False), (2, True)]}
    assert fused | {(ops._gemms.default, count, False) for count in (2, 3)} <= set(seen)


def test_fusion_walks_no_further_in_a_deeper_model(monkeypatch):
    def layers(x, weights):
        saved = []
        for w in weights:
            saved.append(x := (x @ w).relu())
        return saved

    def steps(depth):
        x, *weights = torch.empty(1 + depth, 64, 64, dtype=torch.half)
        graph = make_fx(layers, tracing_mode="fake")(x, weights).graph
        walked.clear()
        fuse_products(graph, Policy(force=True, emulate=True))
        return len(walked)

    walked, following = [], nodes.following
    monkeypatch.setattr(
        nodes, "following", lambda node: (walked.append(x) or x for x in following(node))
    )
    assert 0 < steps(40) <= 12 * steps(4)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(2, 12))]
)
def test_compiled_graphs_match_eager(seed, device, assert_near):
    fn, inputs = random_function(seed), random_inputs(seed, device)
    traced = make_fx(fn)(*(tensor.clone() for tensor in inputs))
    compiled = torch.compile(traced, backend="tilescale", fullgraph=True, options={"force": True})
    assert_near(outcome(compiled, inputs), outcome(fn, inputs), 2**-8)
