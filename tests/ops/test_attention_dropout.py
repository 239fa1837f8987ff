"""Dropout: its statistics, and that backward drops the same weights as forward."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_tilescale  # noqa: F401
from torch_tilescale.runtime.errors import ArgumentError

attention = torch.ops.tilescale.attention
capped = torch.ops.tilescale._capped_attention


def randn(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)


def kept_weights(device, heads, queries, keys, p, seed=0):
    """With equal scores, values that are rows of the identity show each weight."""
    q, k = (torch.zeros(2, heads, n, 64, device=device).bfloat16() for n in (queries, keys))
    identity = torch.eye(keys, -(-keys // 64) * 64, device=device).bfloat16()
    parts = []
    for v in identity.split(64, dim=1):
        torch.manual_seed(seed)
        parts.append(attention(q, k, v, dropout_p=p) != 0)
    return torch.cat(parts, dim=-1)[..., :keys]


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_weights_are_dropped_independently(device, p):
    both = [kept_weights(device, 2, 256, 256, p, seed) for seed in (0, 1)]
    scores = (torch.stack(both).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    assert scores.mean().abs() < 5 / scores.numel() ** 0.5
    for dim in (-1, -2):
        assert scores.mean(dim).abs().max() < 6 / 256**0.5
    shifts = [(dim, 1) for dim in range(3)] + [(d, n) for d in (3, 4) for n in (1, 2, 8, 16, 128)]
    neighbours = [scores.roll(n, dim) for dim, n in shifts] + [scores.roll((8, 8), (3, 4))]
    for other in (*neighbours, scores.mT.triu(1)):
        assert (scores * other).mean().abs() < 5 * (2 / scores.numel()) ** 0.5


@pytest.mark.parametrize(
    ("queries", "keys", "cap", "deterministic"),
    [(150, 190, None, False), (150, 190, None, True), (1, 64, None, False), (70, 130, 2.0, False)],
)
def test_gradients_are_those_of_the_same_drops(device, queries, keys, cap, deterministic):
    kept = kept_weights(device, 4, queries, keys, 0.25)
    inputs = randn(device, 2, 4, queries, 64), *(randn(device, 2, 2, keys, 64) for _ in "kv")

    def written_out(q, k, v):
        k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
        scores = q.double() @ k.mT / 8
        weights = (cap * torch.tanh(scores / cap) if cap else scores).softmax(-1)
        return ((weights * kept / 0.75) @ v).bfloat16()

    torch.manual_seed(0)
    ours, exact = capped(*inputs, None, False, None, cap, 0.25), written_out(*inputs)
    grad = torch.randn_like(ours)
    expected = (exact, *torch.autograd.grad(exact, inputs, grad))
    torch.use_deterministic_algorithms(deterministic)
    try:
        actual = (ours, *torch.autograd.grad(ours, inputs, grad))
    finally:
        torch.use_deterministic_algorithms(False)
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=2**-6 * wanted.abs().max().item())


def test_a_probability_of_one_gives_zeros(device):
    q = randn(device, 1, 2, 70, 64)
    out = attention(q, q, q, dropout_p=1.0)
    assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()


@pytest.mark.parametrize("p", [-0.1, 1.5, torch.nan])
def test_any_other_probability_is_refused(p):
    q = randn("cpu", 1, 2, 70, 64)
    with pytest.raises(ArgumentError, match=f"dropout_p is {p}; it must be from 0 to 1"):
        attention(q, q, q, dropout_p=p)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(device, compiled):
    """The result is linear in v, so its gradient there shows which weights backward kept."""
    q, k, v = (randn(device, 1, 2, 70, 64) for _ in range(3))

    def model(q, k, v):
        return checkpoint(attention, q, k, v, None, False, None, 0.5, use_reentrant=False)

    run = torch.compile(model, fullgraph=True) if compiled else model
    out = run(q, k, v)
    (dv,) = torch.autograd.grad(out, v, out.detach())
    assert (dv.float() * v).sum().item() == pytest.approx(out.float().square().sum().item(), 0.01)
    assert not torch.equal(out, run(q, k, v))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_afresh():
    q = randn("cuda", 1, 2, 200, 64).detach()
    attention(q, q, q, dropout_p=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, q, q, dropout_p=0.5)
    replays = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        replays.append(out.clone())
    assert torch.equal(replays[0], replays[2]) and not torch.equal(*replays[:2])
