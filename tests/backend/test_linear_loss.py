"""A linear layer and its loss, matched as one."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint

import torch_tilescale as ts
from benchmarks.checks import count_calls, count_products
from torch_tilescale.ops.linear_loss import calls as loss_calls

CLASSES, FEATURES = 200, 72


def shifted(x, w, bias, target):
    logits = F.linear(x, w, bias)[..., :-1, :].contiguous().float()
    return F.cross_entropy(logits.view(-1, CLASSES), target[:, 1:].reshape(-1))


def classes_second(x, w, bias, target):
    return F.cross_entropy(F.linear(x, w, bias).float().transpose(1, 2), target, reduction="none")


def by_hand(x, w, bias, target):
    logits = torch.addmm(bias, x.flatten(0, 1), w.T).float() / 2
    return logits.logsumexp(-1) - logits.gather(-1, target.view(-1, 1)).squeeze(-1)


def one_position(x, w, bias, target):
    return F.cross_entropy((x @ w.T)[:, -1].float(), target[:, 0], reduction="sum") + bias.sum()


def tied(x, w, bias, target):
    return F.cross_entropy(
        F.linear(x + F.embedding(target, w), w, bias).flatten(0, 1).float(), target.flatten()
    )


def torch_spelling(x, w, bias, target):
    return F.linear_cross_entropy(x.flatten(0, 1), w, target.flatten(), linear_bias=bias)


@pytest.fixture
def operands(randn):
    def operands(device="cpu", length=12, dtype=torch.bfloat16):
        shapes = (2, length, FEATURES), (CLASSES, FEATURES), (CLASSES,)
        layer = [
            (randn(*shape, device=device, dtype=dtype) / 3).requires_grad_() for shape in shapes
        ]
        return *layer, torch.randint(CLASSES, (2, length), device=device)

    return operands


def step(fn, *args):
    loss = fn(*args)
    return loss.detach(), *torch.autograd.grad(loss, args[:3], torch.full_like(loss, 0.3))


def calls(fn, *args):
    """How often it runs the whole, and the loss alone."""
    return count_calls(lambda: fn(*args), ["_linear_loss_parts", "_cross_entropy"])


@pytest.mark.parametrize(
    "form", [shifted, classes_second, by_hand, one_position, tied, torch_spelling]
)
def test_forms(form, device, operands, rewritten, assert_near):
    if form is torch_spelling and not hasattr(F, "linear_cross_entropy"):
        pytest.skip("this torch has no linear_cross_entropy")
    args, compiled = operands(device), rewritten(form, device)
    assert_near(step(compiled, *args), step(form, *args))
    assert calls(compiled, *args) == [1, 0]
    assert count_products(lambda: compiled(*args)) == (0, 0)


def test_through_inductor_under_autocast_with_changing_lengths(device, operands, assert_near):
    def mixed(*args):
        with torch.autocast(device, torch.bfloat16):
            return shifted(*args)

    compiled = torch.compile(mixed, backend="tilescale", dynamic=True, options={"force": True})
    for length in (12, 17):
        args = operands(device, length, torch.float32)
        with torch.compiler.set_stance("default" if length == 12 else "fail_on_recompile"):
            assert_near(step(compiled, *args), step(mixed, *args))
    assert calls(compiled, *args) == [1, 0]


def checkpointed(*args):
    return checkpoint(shifted, *args, use_reentrant=False)


def only_logged(x, w, bias, target):
    return shifted(x, w, bias, target).detach() + x.sum() + w.sum() + bias.sum()


@pytest.mark.parametrize(("form", "products"), [(checkpointed, 2), (only_logged, 0)])
def test_gradients_that_nothing_reads_are_not_made(
    form, products, device, operands, assert_near, monkeypatch
):
    made, multiply = [], loss_calls.multiply_into
    monkeypatch.setattr(loss_calls, "multiply_into", lambda *args: made.append(multiply(*args)))
    args = operands(device)
    compiled = torch.compile(form, backend="tilescale", options={"force": True})
    assert_near(step(compiled, *args), step(form, *args))
    assert len(made) == products


@pytest.mark.parametrize("items", [None, 20])
def test_a_language_model_with_tied_weights(device, items, rewritten, assert_near):
    sizes = {"vocab_size": CLASSES, "hidden_size": FEATURES, "num_attention_heads": 1}
    config = hf.LlamaConfig(num_hidden_layers=0, tie_word_embeddings=True, use_cache=False, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
    tokens = torch.randint(CLASSES, (2, 12), device=device)

    def loss_of(tokens):
        return model(tokens, labels=tokens, num_items_in_batch=items).loss

    compiled = rewritten(loss_of, device)
    losses = [fn(tokens) for fn in (compiled, loss_of)]
    assert_near(*([loss, *torch.autograd.grad(loss, model.lm_head.weight)] for loss in losses))
    assert calls(compiled, tokens) == [1, 0]


def returned(x, w, bias, target):
    logits = F.linear(x, w, bias)
    return F.cross_entropy(logits.flatten(0, 1), target.flatten()), logits


def fewer_classes(x, w, bias, target):
    return F.cross_entropy(F.linear(x, w, bias)[..., :100].flatten(0, 1), target.flatten() % 100)


def positions_as_classes(x, w, bias, target):
    return F.cross_entropy(F.linear(x, w, bias), torch.zeros(2, CLASSES, dtype=torch.int64))


def overwritten(x, w, bias, target):
    x = x.clone()
    logits = F.linear(x, w, bias)
    x.zero_()
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


@pytest.mark.parametrize("form", [returned, fewer_classes, positions_as_classes, overwritten])
@torch.no_grad()
def test_the_loss_alone_is_taken_where_the_logits_are_needed(
    form, operands, rewritten, assert_near
):
    args, compiled = operands(), rewritten(form, "cpu")
    assert_near(compiled(*args), form(*args))
    assert calls(compiled, *args) == [0, 1]


def head(x, w, target, reduction="mean", keep=False):
    logits = F.linear(x, w).float()
    return F.cross_entropy(logits, target, reduction=reduction), logits if keep else None


def large(count, classes, features):
    x, w = (
        torch.empty(n, features, dtype=torch.bfloat16, requires_grad=True) for n in (count, classes)
    )
    return x, w, torch.zeros(count, dtype=torch.int64)


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ((4096, 32000, 1024), (), "too few to be worth"),
        ((8192, 32000, 8192), (), "more memory than the logits"),
        ((8192, 32000, 1024), ("none",), "make the logits again"),
        ((8192, 32000, 64), (), "too few tiles"),
        ((8192, 32000, 1020), (), "multiple of 8"),
        ((8192, 32000, 1024), ("mean", True), "are returned"),
    ],
)
def test_why_it_is_left(sizes, options, reason, reasons):
    (found,) = reasons(head, *large(*sizes), *options)
    assert reason in found


def test_the_report_has_one_entry_for_both_passes():
    report = ts.explain(head, *large(8192, 32000, 1024))
    assert [kernel.summary for kernel in report.kernels] == [
        "linear + cross_entropy bf16 8192×1024 @ 1024×32000"
    ]
    assert not report.declined
