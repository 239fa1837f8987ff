"""The loss of a linear layer, a few rows at a time, against float64."""

import pytest
import torch
import torch.nn.functional as F

from torch_tilescale.ops.linear_loss import products, speed

OPS = torch.ops.tilescale


@pytest.fixture
def small_rounds(monkeypatch):
    monkeypatch.setattr(speed, "_ROWS", 128)
    monkeypatch.setattr(speed, "_LOGITS", 0)


def operands(device, count=300, classes=200, features=72, dtype=torch.bfloat16):
    x, w, bias = (
        (torch.randn(shape, device=device) * size).to(dtype).requires_grad_()
        for shape, size in (
            ((count, features), 1),
            ((classes, features), features**-0.5),
            (classes, 1),
        )
    )
    target = torch.randint(classes, (count,), device=device)
    target[::7] = -100
    return x, w, bias, target


def ours(x, w, bias, target, weight=None, scale=1.0, smoothing=0.0, reduction="mean"):
    options = scale, -100, smoothing, reduction, torch.float32
    return OPS._linear_loss(x, w, bias, target, weight, *options)


def eager(x, w, bias, target, weight=None, scale=1.0, smoothing=0.0, reduction="mean"):
    wide = torch.promote_types(x.dtype, torch.float32)
    logits, weight = (
        F.linear(x, w, bias).to(wide) * scale,
        None if weight is None else weight.to(wide),
    )
    return F.cross_entropy(logits, target, weight, label_smoothing=smoothing, reduction=reduction)


def assert_as_good_as_eager(x, w, bias, *rest, factor=3.0, **options):
    def results(loss_of, dtype):
        layer = [
            None if t is None else t.detach().to(dtype).requires_grad_(t.requires_grad)
            for t in (x, w, bias)
        ]
        loss = loss_of(*layer, *rest, **options)
        flow = factor * torch.linspace(1, 2, loss.numel(), device=x.device).view(loss.shape)
        trained = [t for t in layer if t is not None and t.requires_grad]
        return loss.detach(), *torch.autograd.grad(loss, trained, flow.to(loss.dtype))

    found = zip(
        results(ours, x.dtype), results(eager, x.dtype), results(eager, torch.float64), strict=True
    )
    for got, theirs, exact in found:
        assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype)
        noise = 1e-4 * exact.abs().max()
        assert (got - exact).abs().max() <= 2 * (theirs - exact).abs().max() + noise


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_each_reduction_over_several_rounds(device, small_rounds, reduction):
    assert speed.rows_at_once(300, 200) == 128
    assert_as_good_as_eager(*operands(device), reduction=reduction)


def test_odd_classes_with_weights_smoothing_and_a_scale(device, small_rounds):
    weight = torch.rand(203, device=device) + 0.5
    assert_as_good_as_eager(*operands(device, classes=203), weight, scale=0.5, smoothing=0.1)


def test_a_frozen_weight_with_a_column_for_each_class(device, small_rounds):
    x, w, _, target = operands(device)
    assert_as_good_as_eager(x, w.detach().mT.contiguous().mT, None, target)


def test_float16_keeps_the_gradients_that_a_loss_scale_would(device):
    x, w, bias, target = operands(device, count=64, dtype=torch.float16)
    with torch.no_grad():
        bias[100:] -= 14
    target = target.clamp_max(99)
    (found,) = torch.autograd.grad(ours(x, w, bias, target) * 2**16, w)
    (exact,) = torch.autograd.grad(eager(x.double(), w.double(), bias.double(), target) * 2**16, w)
    unlikely = exact[100:].float()
    torch.testing.assert_close(
        found[100:].float(), unlikely, rtol=0, atol=unlikely.abs().max() / 32
    )


@pytest.mark.parametrize("count", [0, 20])
def test_no_target_counts(device, count):
    *layer, target = operands(device, count)
    loss = ours(*layer, torch.full_like(target, -100))
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, layer))


def test_backward_can_run_twice_but_not_be_differentiated(device):
    *layer, target = operands(device, count=20)
    loss = ours(*layer, target)
    first, second = (torch.autograd.grad(loss, layer, create_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with pytest.raises(NotImplementedError, match="double backward"):
        (first[0].sum() + loss).backward()


def test_opcheck(device):
    *layer, target = operands(device, count=20)
    options = target, None, 1.0, -100, 0.0, "mean", torch.float32
    flow = torch.ones((), device=device)
    torch.library.opcheck(
        OPS._linear_loss_parts, (*(t.detach() for t in layer), *options, flow, [True] * 3)
    )
    torch.library.opcheck(OPS._linear_loss, (*layer, *options))


def test_a_cluster_past_the_edge_adds_nothing_twice(device):
    family = products.family("bfloat16", True, False, True)
    member = next(
        family.buildable(m for m in family.members if m.candidate.schedule.grid.cluster > 1)
    )
    a, b = (torch.randint(-3, 4, (80, n), device=device).bfloat16() for n in (328, 264))
    c = torch.ones(328, 264, device=device)
    family.executable_of(member)(a, b, c)
    assert torch.equal(c, 1 + a.float().T @ b.float())


@pytest.mark.parametrize(
    ("count", "classes", "rows"),
    [(8192, 128256, 4096), (8190, 128256, 4096), (4097, 128256, 2176), (4000, 128256, 4000), (9000, 1000, 9000), (0, 8, 0)],
)  # fmt: skip
def test_rounds_are_equal(count, classes, rows):
    assert speed.rows_at_once(count, classes) == rows


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50257, 32000])
def test_a_vocabulary_repeats_bit_for_bit(classes):
    x, w, _, target = operands("cuda", 9001, classes, 768)
    assert_as_good_as_eager(x, w, None, target)
    first, second = (torch.autograd.grad(ours(x, w, None, target), (x, w)) for _ in range(2))
    assert all(map(torch.equal, first, second))
