"""A rule is an expression for a mask's element: bool where a key is seen, or a float to add.

Its indices are batch, head, query and key. The part of it that only limits `key - query` needs
no work for each element and no list of tiles, so it is taken apart from the rest.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_tilescale.lowering.dtypes import is_float
from torch_tilescale.ops.expression import terms, text
from torch_tilescale.ops.expression.terms import CONSTANT, INDEX, INPUT, NUMBER, Term

BATCH, HEAD, QUERY, KEY = (terms.leaf(INDEX, "int64", axis) for axis in range(4))
_ONE = terms.constant("int64", 1)

# The factor of each index and number, and of _ONE.
Linear = dict[Term, int]


class Parts(NamedTuple):
    """`key - query` is at least each of `lower`, and at most each of `upper`.

    `rest` is empty or a rule, with `numbers` of its own. Those stand for its constants too, which
    would otherwise make each length a kernel of its own.
    """

    lower: tuple[Linear, ...]
    upper: tuple[Linear, ...]
    rest: str
    numbers: tuple[Linear, ...]


@functools.cache
def reading(dtype: str) -> str:
    """The rule for a mask that is its one input."""
    return text.write([terms.leaf(INPUT, dtype, 0)])


def result_of(rule: str) -> Term:
    results = text.parse(rule)
    if len(results) != 1 or not (results[0].dtype == "bool" or is_float(results[0].dtype)):
        raise terms.malformed("a mask's rule gives one bool or one float")
    return results[0]


@functools.lru_cache(maxsize=1024)
def split(rule: str, inputs: tuple[str, ...], numbers: int) -> Parts:
    """`inputs` are the tensors' dtypes. Raises ArgumentError if the rule reads anything else."""
    result = result_of(rule)
    given = {BATCH, HEAD, QUERY, KEY, *(terms.leaf(NUMBER, "int64", n) for n in range(numbers))}
    given |= {terms.leaf(INPUT, dtype, n) for n, dtype in enumerate(inputs)}
    for term in terms.in_order([result]):
        if term.op in terms.LEAVES and term not in given:
            raise terms.malformed(f"no {term.dtype} {term.op}({term.literal}) is given")
    lower, upper, rest = divide(result)
    if rest is None:
        return Parts(lower, upper, "", ())
    steps = terms.in_order([rest])
    divisors = {term.args[1] for term in steps if term.op in ("floordiv", "mod")}
    passed = {
        term: _linear(term) or {}
        for term in steps
        if term.op in (NUMBER, CONSTANT) and term.dtype == "int64" and term not in divisors
    }
    changes = {term: terms.leaf(NUMBER, "int64", n) for n, term in enumerate(passed)}
    return Parts(lower, upper, text.write(terms.substitute([rest], changes)), (*passed.values(),))


def divide(result: Term) -> tuple[tuple[Linear, ...], tuple[Linear, ...], Term | None]:
    """The lower and upper limits of `key - query`, and whatever else the rule asks."""
    lower, upper, rest = [], [], []
    for condition in _conditions(result) if result.dtype == "bool" else [result]:
        excess = _excess(condition)
        if excess is None:
            rest.append(condition)
            continue
        others = {term: factor for term, factor in excess.items() if term not in (QUERY, KEY)}
        slopes = excess.get(QUERY, 0), excess.get(KEY, 0)
        if max(excess.values(), default=0) <= 0 and all(t.op != NUMBER for t in excess):
            continue  # No index is negative, so it always holds.
        if BATCH in others or HEAD in others or slopes not in ((1, -1), (-1, 1)):
            rest.append(condition)
        elif slopes == (1, -1):
            lower.append(others)
        else:
            upper.append(_sum((others, -1)))
    joined = functools.reduce(lambda a, b: terms.apply("and", "bool", a, b), rest) if rest else None
    return tuple(lower), tuple(upper), joined


@functools.lru_cache(maxsize=1024)
def reads_query(rule: str) -> bool:
    """Whether it uses the query's index, beyond its band."""
    *_, rest = divide(result_of(rule))
    return rest is not None and QUERY in terms.in_order([rest])


def value_of(linear: Linear, numbers: Sequence[int]) -> int:
    return sum(f if term is _ONE else f * numbers[int(term.literal)] for term, f in linear.items())


def sees_first_key(result: Term) -> bool:
    """Whether every query is sure to, whatever the lengths."""
    lower, upper, rest = divide(result)
    fixed = all(set(limit) <= {_ONE} and limit.get(_ONE, 0) >= 0 for limit in upper)
    return rest is None and not lower and fixed


def _conditions(term: Term) -> Iterator[Term]:
    """Terms that all hold exactly where this one does."""
    if term.op == "and":
        for arg in term.args:
            yield from _conditions(arg)
    elif term.op in ("lt", "le") and term.args[0].op == "abs" and term.args[0].dtype == "int64":
        (inside,), limit = term.args[0].args, term.args[1]
        for side in (inside, terms.apply("neg", "int64", inside)):
            yield terms.apply(term.op, "bool", side, limit)
    elif term is not terms.constant("bool", True):
        yield term


def _excess(condition: Term) -> Linear | None:
    """What is at most 0 exactly where the condition holds."""
    if condition.op not in ("lt", "le"):
        return None
    left, right = map(_linear, condition.args)
    if left is None or right is None:
        return None
    return _sum((left, 1), (right, -1), ({_ONE: 1}, int(condition.op == "lt")))


def _linear(term: Term) -> Linear | None:
    if term.op == "cast" and term.dtype in ("int32", "int64"):  # An index fits in either.
        inner = _linear(term.args[0])
        return inner if inner is not None and inner in ({QUERY: 1}, {KEY: 1}) else None
    if term.dtype != "int64":  # Narrower arithmetic may wrap.
        return None
    if term.op in (INDEX, NUMBER):
        return {term: 1}
    if term.op == CONSTANT:
        return _sum(({_ONE: 1}, int(term.literal)))
    if term.op not in ("add", "sub", "neg", "mul"):
        return None
    args = [linear for linear in map(_linear, term.args) if linear is not None]
    if len(args) < len(term.args):
        return None
    if term.op != "mul":
        return _sum(*zip(args, {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[term.op], strict=True))
    for factor, other in (args, args[::-1]):
        if set(factor) <= {_ONE}:
            return _sum((other, factor.get(_ONE, 0)))
    return None


def _sum(*scaled: tuple[Linear, int]) -> Linear:
    total: Counter[Term] = Counter()
    for linear, times in scaled:
        total.update({term: factor * times for term, factor in linear.items()})
    return {term: factor for term, factor in total.items() if factor}
