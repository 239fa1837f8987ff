import math

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.lowering.passes.fast_maths import use_accurate_shortcuts
from torch_tilescale.ops.expression import terms, text
from torch_tilescale.ops.expression.in_kernel import evaluate
from torch_tilescale.ops.expression.rewrites import cheapened, without_roundings
from torch_tilescale.runtime.errors import ArgumentError

X = terms.leaf(terms.INPUT, "float32", 0)
SPECIAL = [0.0, -0.0, 1e-30, -1e-9, 1e-4, -1.0, 87.5, -87.5, 1e30, math.inf, -math.inf, math.nan]


def of(op, *args, dtype="float32"):
    made = (x if isinstance(x, terms.Term) else terms.constant("float32", x) for x in args)
    return terms.apply(op, dtype, *made)


def rounded(term, dtype="bfloat16"):
    return terms.cast("float32", terms.cast(dtype, term))


def run(results, x, prepare=lambda program: program):
    def store(values, out, i):
        for row, value in enumerate(evaluate(results, lambda leaf: values[i], hold=True)):
            out[row, i] = value

    @T.prim_func
    def kernel(values: T.Tensor(len(x)), out: T.Tensor((len(results), len(x)))):
        with T.Kernel(1):
            for i in T.Parallel(len(x)):
                store(values, out, i)

    return ts.compile(prepare(kernel), out_idx=1)(x)


def points(device):
    return torch.cat([torch.linspace(-12, 12, 500), torch.tensor(SPECIAL)]).to(device)


def test_text_is_read_back_as_the_same_terms():
    tiny, mask = of("mul", X, -1.5e-07), of("lt", X, math.inf, dtype="bool")
    results = (of("where", mask, tiny, -0.0), terms.cast("bfloat16", of("max", tiny, math.nan)))
    assert text.parse(text.write(results)) == results
    assert text.write([of("add", X, X)]) == "v1; float32 input(0); float32 add(0, 0); return 1"
    assert terms.constant("float32", 0.0) is not terms.constant("float32", -0.0)


MALFORMED = {
    "": "starts with",
    "v2; float32 input(0); return 0": "this release reads v1",
    "v1; float32 input(0)": "does not end with",
    "v1; float32 input(0); return 1": "earlier steps",
    "v1; float32 input(0); return -1": "earlier steps",
    "v1; float32 input(0); return ": "earlier steps",
    "v1; float32 neg(0); return 0": "earlier steps",
    "v1; float32 input(-1); return 0": "there is no input",
    "v1; complex64 input(0); return 0": "there is no input",
    "v1; float32 input(0); float32 print(0); return 1": "there is no print",
    "v1; float32 input(0); float32 add(0); return 1": "there is no add",
    "v1; float32 input(0); int32 add(0, 0); return 1": "there is no add",
    "v1; int32 input(0); int32 exp(0); return 1": "there is no exp",
    "v1; int32 input(0); int32 div(0, 0); return 1": "there is no div",
    "v1; int32 input(0); int32 constant(0); int32 mod(0, 1); return 2": "there is no mod",
    "v1; int8 constant(128); return 0": "not a value of int8",
    "v1; float32 constant(1 + 1); return 0": "not a number",
    "v1; float32 constant(len([])); return 0": "not a step",
    "v1; " + "float32 input(0); " * 257 + "return 0": "the most is 256",
}


@pytest.mark.parametrize("source", MALFORMED, ids=lambda source: source[:60])
def test_malformed_text_is_refused(source):
    with pytest.raises(ArgumentError, match=MALFORMED[source]):
        text.parse(source)


def test_functions_agree_with_torch(device):
    x = points(device)
    cases = {of(name, X): getattr(torch, name)(x.double()) for name in (*terms.FUNCTIONS, "abs")}
    cases |= {of("div", 3, X): 3 / x.double(), of("max", X, 1): x.double().clamp_min(1)}
    actual = run(list(cases), x)
    expected = torch.stack(list(cases.values())).float()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-37, equal_nan=True)


def test_cheaper_forms_are_as_accurate(device):
    x, tanh, exp = points(device), of("tanh", X), of("exp", X)
    exact = x.double()
    cases = {
        of("add", of("erf", X), 1): exact.erf() + 1,
        of("add", 1, tanh): exact.tanh() + 1,
        of("sub", 1, of("mul", tanh, tanh)): 1 - exact.tanh() ** 2,
        of("div", X, of("add", of("exp", of("neg", X)), 1)): exact / ((-exact).exp() + 1),
        of("div", exp, of("add", exp, 1)): exact.exp() / (exact.exp() + 1),
        of("div", X, 3): exact / 3,
        of("max", X, 0): exact.clamp_min(0),
        of("min", X, 6): exact.clamp_max(6),
    }
    results = cheapened(list(cases))
    assert not {"erf", "tanh", "exp", "min", "max"} & {t.op for t in terms.in_order(results)}
    actual = run(results, x, use_accurate_shortcuts)
    expected = torch.stack(list(cases.values())).float()
    torch.testing.assert_close(actual, expected, rtol=5e-7, atol=5e-7, equal_nan=True)


def test_a_term_that_is_shared_many_times_is_computed_once(device):
    term = X
    for _ in range(40):
        term = of("mul", of("add", term, term), 0.5)
    x = torch.linspace(-1, 1, 8, device=device)
    assert torch.equal(run([term], x)[0], x)


def test_only_the_last_rounding_stays():
    chain = terms.cast("bfloat16", of("exp", rounded(of("neg", rounded(X)))))
    assert without_roundings([chain]) == [terms.cast("bfloat16", of("exp", of("neg", X)))]


def test_roundings_stay_where_a_result_could_jump():
    for jump in (of("lt", rounded(X), 0.5, dtype="bool"), terms.cast("int32", rounded(X))):
        assert without_roundings([jump]) == [jump]
    sign, small = (of("lt", rounded(X, t), 0, dtype="bool") for t in ("bfloat16", "float16"))
    assert without_roundings([sign, small]) == [of("lt", X, 0, dtype="bool"), small]
