"""How a mask's rule is simplified, and taken apart into a band and the rest."""

import pytest
import torch

from torch_tilescale.ops.attention import rules
from torch_tilescale.ops.attention.rules import HEAD, KEY, QUERY
from torch_tilescale.ops.attention.scoring import of_rule
from torch_tilescale.ops.attention.variant import CAUSAL, WINDOW
from torch_tilescale.ops.expression import terms, text
from torch_tilescale.ops.expression.simplify import simplified
from torch_tilescale.runtime.errors import ArgumentError

LENGTH = terms.leaf(terms.NUMBER, "int64", 0)


def of(op, *args):
    args = [terms.constant("int64", x) if isinstance(x, int) else x for x in args]
    return terms.apply(op, "bool" if op in terms.COMPARISONS else args[-1].dtype, *args)


def scoring(result):
    return of_rule(text.write([simplified(result)]), [], [7], (1, 1, 100, 200), False)


@pytest.mark.parametrize(
    ("result", "kind", "band"),
    [
        (of("le", KEY, QUERY), CAUSAL, (-100, 0)),
        (of("not", of("lt", QUERY, KEY)), CAUSAL, (-100, 0)),
        (of("lt", KEY, QUERY), WINDOW, (-100, -1)),
        (of("le", KEY, of("add", QUERY, of("mul", LENGTH, 3))), WINDOW, (-100, 21)),
        (of("lt", of("abs", of("sub", QUERY, KEY)), LENGTH), WINDOW, (-6, 6)),
        (of("le", KEY, of("add", QUERY, 198)), WINDOW, (-100, 198)),
        (of("le", KEY, of("add", QUERY, 199)), None, (-100, 199)),
        (of("le", QUERY, of("add", KEY, 98)), WINDOW, (-98, 200)),
        (of("le", QUERY, of("add", KEY, 2**62)), None, (-100, 200)),
        (of("le", KEY, of("sub", QUERY, 2**62)), WINDOW, (-100, -100)),
        (of("le", 0, QUERY), None, (-100, 200)),
    ],
)
def test_limits_on_the_diagonal_become_a_band(result, kind, band):
    found = scoring(result)
    assert (found.form.band, found.band, found.form.rule) == (kind, band, None)


@pytest.mark.parametrize(
    "result",
    [
        of("le", KEY, of("mul", QUERY, 2)),
        of("le", KEY, of("add", QUERY, HEAD)),
        of("lt", KEY, LENGTH),
        of("le", 1, QUERY),
        of("or", of("le", KEY, QUERY), of("lt", KEY, 9)),
        of("le", *(terms.cast("int8", index) for index in (KEY, QUERY))),
    ],
)
def test_anything_else_is_left_for_each_element(result):
    found = scoring(result)
    assert found.form.band is None and found.form.rule is not None


def test_constants_do_not_change_the_kernel():
    five, nine = (scoring(of("lt", KEY, n)) for n in (5, 9))
    assert five.form == nine.form == scoring(of("lt", KEY, LENGTH)).form
    assert (five.numbers, nine.numbers) == ((5,), (9,))


def test_constants_fold_as_their_type_rounds():
    near_one = terms.cast("bfloat16", terms.constant("float32", 1.001))
    assert simplified(of("eq", near_one, terms.constant("bfloat16", 1))).literal is True
    wraps = of("add", *[terms.constant("int8", 100)] * 2)
    assert simplified(wraps) is wraps


def test_a_float_comparison_is_not_reversed():
    bias = terms.leaf(terms.INPUT, "float32", 0)
    result = of("not", of("lt", bias, terms.constant("float32", 0)))
    assert simplified(result) is result


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (rules.reading("bool"), r"no bool input\(0\) is given"),
        (text.write([KEY]), "gives one bool or one float"),
        ("__import__('os')", "this release reads v1"),
    ],
)
def test_a_malformed_rule_is_refused(rule, message):
    q = torch.zeros(1, 1, 70, 8, dtype=torch.bfloat16)
    with pytest.raises(ArgumentError, match=message):
        torch.ops.tilescale._attention_forward(
            q, q, q, None, 0.0, None, False, None, 0.0, rule, [], []
        )
