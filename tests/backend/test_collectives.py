"""The backend overlaps a graph's collectives. One process stands in for the ranks."""

import logging

import pytest
import torch
from language.harness import assert_equal, integers
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tilescale.backend.graph_pass import take_operations
from torch_tilescale.backend.policy import Policy
from torch_tilescale.distributed import loopback

GROUP, collectives = loopback(2), torch.ops._c10d_functional
narrowed = torch.ops.prims.convert_element_type


def gathered(x):
    return collectives.wait_tensor(collectives.all_gather_into_tensor(x, 2, GROUP))


def scattered(x, reduction="sum"):
    return collectives.wait_tensor(collectives.reduce_scatter_tensor(x, reduction, 2, GROUP))


def _rewritten(function, mode, on=True):
    shapes = (4, 6, 16), (16, 16), (16,)
    args = [integers(*shape, dtype=torch.bfloat16).sign() for shape in shapes]
    module = make_fx(function, tracing_mode=mode)(*args)
    with next(iter(module.graph.nodes)).meta["val"].fake_mode:
        policy = Policy(force=True, emulate=True, disabled=("fusion",), overlap_collectives=on)
        take_operations(module.graph, policy)
    module.graph.lint()
    module.recompile()
    names = (str(node.target).split(".") for node in module.graph.nodes)
    return module, args, [n[1] for n in names if n[0] in ("tilescale", "_c10d_functional")]


def along_tokens(x, w, bias):
    return torch.nn.functional.linear(torch.cat(gathered(x).chunk(2), 1), w, bias)


def twice(x, w, bias):
    whole = gathered(x)
    return whole.sum() + whole @ w.T + whole @ w


def under_autocast(x, w, bias):
    whole = torch.cat(gathered(x.float() * 1.001).chunk(2), 1)
    return narrowed(whole, w.dtype) @ w.T


def twice_under_autocast(x, w, bias):
    whole = gathered(x.float() * 1.001)
    return narrowed(whole, w.dtype) @ w.T + narrowed(whole, w.dtype) @ w


def viewed_after_its_cast(x, w, bias):
    whole = narrowed(gathered(x.float()).permute(1, 0, 2).contiguous(), w.dtype)
    return (whole @ w).flatten() + whole.view(-1)


def back_along_tokens(x, w, bias):
    return scattered(torch.cat((x @ w.T).chunk(2, 1)))


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (along_tokens, ["all_gather_gemm"]),
        (under_autocast, ["all_gather_gemm"]),
        (twice_under_autocast, ["_all_gather_gemm", "gemm"]),
        (viewed_after_its_cast, ["_all_gather_gemm"]),
        (twice, ["_all_gather_gemm", "gemm"]),
        (back_along_tokens, ["gemm_reduce_scatter"]),
    ],
)
def test_what_is_overlapped(monkeypatch, function, calls, mode):
    module, args, found = _rewritten(function, mode)
    assert found == calls
    monkeypatch.setitem(globals(), "gathered", lambda x: torch.cat([x, x]))
    monkeypatch.setitem(globals(), "scattered", lambda x: sum(x.chunk(2)))
    assert_equal(module(*args), function(*args))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, bias: scattered(x @ w, "avg"), "the reduction is avg"),
        (lambda x, w, bias: scattered(torch.addmm(bias, x[0], w)), "each rank adds a bias"),
        (lambda x, w, bias: (scattered(y := x @ w), y), "something else reads"),
        (lambda x, w, bias: (y := gathered(x)[0]).T @ y, None),
        (lambda x, w, bias: (y := gathered(w)) @ y.T, "its weights are made after"),
        (lambda x, w, bias: scattered(torch.cat((x @ w).chunk(2, 2))), None),
        (lambda x, w, bias: narrowed(gathered(x.char()), w.dtype) @ w, None),
        (lambda x, w, bias: narrowed(y := gathered(x.float()), w.dtype) @ w + y, None),
    ],
)
def test_what_is_left(caplog, function, reason):
    with caplog.at_level(logging.INFO, "torch_tilescale"):
        assert "wait_tensor" in _rewritten(function, "fake")[2]
    assert (f"not overlapped: {reason}" if reason else "mm") in caplog.text


def test_it_is_off_by_default():
    assert not Policy.from_options(None, {})[0].overlap_collectives
    assert "all_gather_into_tensor" in _rewritten(along_tokens, "fake", on=False)[2]
