"""`_fused_gemm` and `_gemms`. Small integers make every result exact."""

import pytest
import torch

import torch_tilescale  # noqa: F401
from torch_tilescale.ops.expression import terms, text
from torch_tilescale.ops.gemm import clear_plans, describe, fused_plans, kernels, tiles
from torch_tilescale.runtime.errors import ArgumentError

fused_gemm, gemms = torch.ops.tilescale._fused_gemm, torch.ops.tilescale._gemms
HALF = torch.float16


@pytest.fixture
def ints(device):
    return lambda *shape, dtype=HALF: torch.randint(-2, 3, shape, device=device).to(dtype)


def leaves(*dtypes):
    found = (terms.leaf(terms.INPUT, dtype, at) for at, dtype in enumerate(dtypes))
    return [terms.cast("float32", leaf) for leaf in found]


def of(op, *args):
    return terms.apply(op, "float32", *args)


def halves(*results):
    return text.write([terms.cast("float16", result) for result in results])


def assert_equal(actual, expected, dtypes=None):
    for got, wanted, dtype in zip(actual, expected, dtypes or [HALF] * len(actual), strict=True):
        assert got.is_contiguous()
        torch.testing.assert_close(got, wanted.to(dtype), rtol=0, atol=0)


P, Q = leaves("float32", "float32")
GATED = halves(P, Q, of("mul", P, Q))
RESIDUAL = halves(of("add", *leaves("float32", "float16")))


def test_every_kind_of_input_and_result(ints):
    p, scalar, row, column, tile, mask = leaves(
        "float32", "float32", "float16", "int32", "float16", "bool"
    )
    total = of(
        "mul", of("add", of("mul", of("add", of("mul", p, scalar), row), column), tile), mask
    )
    epilogue = text.write([terms.cast("float16", p), total, terms.apply("lt", "bool", p, row)])
    a, b = ints(2, 136, 72), ints(2, 72, 80)
    s, r, c = ints(dtype=torch.float32), ints(2, 1, 80), ints(136, 1, dtype=torch.int32)
    t, m = ints(2, 136, 80), ints(136, 80, dtype=torch.bool)
    product = a.float() @ b.float()
    assert_equal(
        fused_gemm(a, [b], [s, r, c, t, m], epilogue),
        [product, ((product * s + r) * c + t) * m, product < r],
        [HALF, torch.float32, torch.bool],
    )


@pytest.mark.parametrize("n", [72, 21])
def test_two_weights_or_two_halves_of_one(n, ints):
    a, weight = ints(70, 136), ints(2 * n, 136)
    gate, up = weight.T.chunk(2, dim=1)
    p, q = a.float() @ gate.float(), a.float() @ up.float()
    assert_equal(fused_gemm(a, [gate, up], [], GATED), [p, q, p * q])
    assert_equal(fused_gemm(a, [gate, up], [], GATED, True), [torch.cat([p, q], 1), p * q])
    assert_equal(fused_gemm(a, [gate, up.contiguous()], [], GATED), [p, q, p * q])
    assert_equal(fused_gemm(a, [gate, gate], [], GATED), [p, p, p * p])


def test_tensors_that_tma_cannot_read(ints):
    a, b = ints(40 * 21 + 1)[1:].view(40, 21), ints(21, 48)
    for residual in (ints(48, 40).T, ints(40 * 48 + 3)[3:].view(40, 48), ints(40, 96)[:, ::2]):
        assert_equal(fused_gemm(a, [b], [residual], RESIDUAL), [a.float() @ b.float() + residual])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 48, 24), (40, 0, 24), (40, 48, 0)])
def test_size_zero(m, n, k, ints):
    a, b, residual = ints(m, k), ints(k, n), ints(m, n)
    assert_equal(fused_gemm(a, [b], [residual], RESIDUAL), [a.float() @ b.float() + residual])
    other = ints(k, 16)
    assert_equal(gemms(a, [b, other], [None, None]), [a.float() @ x.float() for x in (b, other)])


@pytest.mark.parametrize("widths", [(136, 8, 72), (33, 70, 1)])
def test_side_by_side_with_and_without_biases(widths, ints):
    a, weights = ints(70, 136), [ints(n, 136).T for n in widths]
    biases = [ints(widths[0]), None, ints(widths[2] + 1)[1:]]
    products = [a.float() @ weight.float() for weight in weights]
    expected = [products[0] + biases[0], products[1], products[2] + biases[2]]
    assert_equal(gemms(a, weights, biases), expected)


def test_no_weight_is_copied():
    a, weight = torch.empty(64, 64, dtype=HALF), torch.empty(256, 64, dtype=HALF)
    parts = weight.T.chunk(2, dim=1)
    gated = fused_plans.fused_arrangement(a, parts, [], GATED)
    side_by_side = fused_plans.side_by_side_arrangement(a, parts, [None, None])
    assert not any(read.padding for read in (*gated.reads, *side_by_side.reads))


@pytest.mark.parametrize("kind", ["gated", "residual", "side by side"])
def test_the_kernels_of_large_sizes(kind, ints):
    """They run here on ragged edges, with several tiles for each block."""

    def case(make, m, n, k):
        a, b, residual = make(m, k), [make(n, k).T, make(n, k).T], make(m, n)
        if kind == "gated":
            return a, b, [], fused_plans.fused_arrangement(a, b, [], GATED)
        if kind == "residual":
            return (
                a,
                b[:1],
                [residual],
                fused_plans.fused_arrangement(a, b[:1], [residual], RESIDUAL),
            )
        return a, b, [], fused_plans.side_by_side_arrangement(a, b, [None, None])

    *_, large = case(lambda *shape: torch.empty(shape, dtype=HALF, device="meta"), 8192, 4096, 2048)
    a, b, inputs, _ = case(ints, 328, 520, 200)
    expected = [a.float() @ weight.float() + sum(inputs) for weight in b]
    expected += [expected[0] * expected[-1]] * (kind == "gated")
    actual = [torch.empty_like(result, dtype=HALF) for result in expected]
    tensors = [a, *(weight.T for weight in b), *inputs, *actual]
    kernel = kernels.select(large.problem)
    kernel(*(tensors if kind == "side by side" else (x[None] for x in tensors)))
    assert_equal(actual, expected)
    assert (kernel.build().spill_bytes, kernel.build().notices) == (0, ())


def zeros(*shape, dtype=HALF, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


A, B, R = zeros(8, 16), zeros(16, 24), zeros(8, 24)
REFUSED = {
    "it starts with 'relu": (fused_gemm, A, [B], [], "relu(x)"),
    "is not a step": (fused_gemm, A, [B], [], "v1; print('x'); return 0"),
    r"reads float16 input\(1\)": (fused_gemm, A, [B], [], RESIDUAL),
    "its inputs are float32, float32": (fused_gemm, A, [B], [R.float()], RESIDUAL),
    r"reads int64 index\(0\)": (fused_gemm, A, [B], [], "v1; int64 index(0); return 0"),
    "b has 0 items": (fused_gemm, A, [], [R], RESIDUAL),
    "inputs has 7 items": (fused_gemm, A, [B], [R] * 7, RESIDUAL),
    "return has 1 items; it must have from 2": (fused_gemm, A, [B], [R], RESIDUAL, True),
    "must have one type": (fused_gemm, A, [B], [], text.write([P, terms.cast("bool", P)]), True),
    "24 bytes an element": (fused_gemm, A, [B], [], text.write([terms.cast("int64", P)] * 3)),
    "must broadcast": (fused_gemm, A, [B], [zeros(8, 2)], RESIDUAL),
    "must be one of": (fused_gemm, A, [B], [R.to(torch.complex64)], RESIDUAL),
    "they must have one": (fused_gemm, A, [B, zeros(16, 8)], [], GATED),
    "2 or 3 dimensions": (fused_gemm, A[None, None], [B], [R], RESIDUAL),
    "must have 16 rows": (gemms, A, [B, R], [None, None]),
    "bias has 1 items; it must have 2": (gemms, A, [B, B], [None]),
    r"it must be \(24,\)": (gemms, A, [B, B], [None, R]),
    "must have 2 dimensions": (gemms, A[None], [B, B], [None, None]),
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.parametrize("on", ["cpu", "meta"])
def test_bad_arguments(message, on, capsys):
    op, *args = REFUSED[message]
    moved = torch.fx.node.map_aggregate(args, lambda x: x.to(on) if torch.is_tensor(x) else x)
    with pytest.raises(ArgumentError, match=message):
        op(*moved)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(("m", "layout"), [(1, "nt"), (13, "nn"), (16, "tt")])
def test_few_rows_on_large_weights(m, layout, ints, monkeypatch):
    monkeypatch.setattr(tiles, "_SKINNY_WEIGHTS", 0)
    clear_plans()
    n, k = 200, 264

    def matrix(letter, rows, columns):
        return ints(columns, rows).T if letter == "t" else ints(rows, columns)

    a, b, other = matrix(layout[0], m, k), matrix(layout[1], k, n), matrix(layout[1], k, 72)
    row, residual, p = ints(n), ints(m, n), a.float() @ b.float()
    assert describe(a, b, row).choice.summary.startswith(tiles.SKINNY.name)
    assert_equal([torch.ops.tilescale.gemm(a, b, row)], [p + row])
    if layout == "nt":
        assert_equal(fused_gemm(a, [b, b], [], GATED), [p, p, p * p])
    elif layout == "nn":
        assert_equal(fused_gemm(a, [b], [residual], RESIDUAL), [p + residual])
        assert_equal([torch.ops.tilescale.gemm(a, b, residual)], [p + residual])
    else:
        assert_equal(gemms(a, [b, other], [row, None]), [p + row, a.float() @ other.float()])
    clear_plans()
