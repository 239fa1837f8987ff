"""The text of epilogues and mask rules, which reaches the parser from exported graphs."""

import contextlib
import math
import random
import re

import pytest
import torch

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.ops.attention import rules
from torch_tilescale.ops.expression import terms, text
from torch_tilescale.ops.expression.rewrites import cheapened, without_roundings
from torch_tilescale.ops.expression.simplify import simplified
from torch_tilescale.runtime.errors import ArgumentError

UNARY = ("neg", "abs", "not", "cast", *terms.FUNCTIONS)
BINARY = ("add", "sub", "mul", "div", "floordiv", "mod", "min", "max", "and", "or", "xor")
NUMBERS = (0, 1, -1, 2, 7, True, -0.0, 0.5, 1e-320, 1e300, 2**63 - 1, -(2**63), math.inf, math.nan)
PIECES = (*BYTES, *UNARY, *BINARY, *terms.LEAVES, "constant", "where", "return ", "; ", ", ", "(")
ODD_PIECES = (")", "-", "9" * 5000, "1e+999", "nan", "True", "٣", "\n", "\0", "", "0", "1", "255")


def random_term(rng, numbers=NUMBERS, dtypes=tuple(BYTES)):
    """It draws any operands, and keeps the steps that are well typed."""
    made = [rules.QUERY, rules.KEY, terms.leaf(terms.INPUT, rng.choice(dtypes), 0)]
    for _ in range(60):
        op = rng.choice([*UNARY, *BINARY, *terms.COMPARISONS, *["where", "constant", "cast"] * 4])
        first = rng.choice([*made, *made[-3:] * 4])
        alike = [term for term in made if term.dtype == first.dtype]
        tests = [term for term in made if term.dtype == "bool"] or made
        args = [first, rng.choice(alike)][: 1 if op in UNARY else 2]
        dtype = rng.choice(dtypes) if op == "cast" else first.dtype
        with contextlib.suppress(ArgumentError):
            if op == "constant":
                made.append(terms.constant(dtype, rng.choice(numbers)))
            else:
                args = [rng.choice(tests), *args] if op == "where" else args
                made.append(terms.apply(op, "bool" if op in terms.COMPARISONS else dtype, *args))
    return made[-1]


def damaged(rng, source):
    pieces = re.findall(r"\w+|\W", source)
    for _ in range(rng.choice((1, 1, 1, 2, 5))):
        at = rng.randrange(len(pieces) + 1)
        pieces[at : at + rng.choice((0, 1, 1, 4))] = [rng.choice((*PIECES, *ODD_PIECES * 4))]
    return "".join(pieces)


def use(results):
    """What the ops do with an expression before they trace it."""
    for changed in (cheapened(results), without_roundings(results), map(simplified, results)):
        assert [term.dtype for term in changed] == [term.dtype for term in results]
    with contextlib.suppress(ArgumentError):
        rules.split(text.write(results), tuple(BYTES)[:1], 0)


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_any_text_is_read_back_or_refused(first):
    refused = 0
    for rng in map(random.Random, range(first, first + 200)):
        source = text.write([term := random_term(rng)])
        assert text.parse(source) == (term,)
        use([term])
        for _ in range(10):
            try:
                results = text.parse(damaged(rng, source))
            except ArgumentError:
                refused += 1
            else:
                assert text.parse(text.write(results)) == results
                use(results)
    assert 1000 < refused < 2000


_IN_TORCH = {
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "min": torch.minimum,
    "max": torch.maximum,
    "mod": torch.remainder,
    "floordiv": torch.floor_divide,
    "cast": torch.clone,
}


def in_torch(result):
    places = torch.arange(-3, 9)
    values = {rules.QUERY: places[:, None], rules.KEY: places}
    for term in terms.in_order([result]):
        if term.op == terms.CONSTANT:
            values[term] = torch.tensor(term.literal)
        elif term.op == terms.INPUT:
            values[term] = (places[:, None] * 5 + places) % 3
        elif term.args:
            function = _IN_TORCH.get(term.op) or getattr(torch, term.op)
            values[term] = function(*(values[arg] for arg in term.args))
        values[term] = values[term].to(getattr(torch, term.dtype))
    return values[result].expand(len(places), len(places))


def test_simplifying_a_rule_keeps_its_values():
    for rng in map(random.Random, range(500)):
        term = random_term(rng, (0, 1, -1, 2, 7, True), ("bool", "bool", "int32", "int64"))
        assert in_torch(simplified(term)).equal(in_torch(term)), text.write([term])
