"""Expressions as text: `v1; int64 index(3); int64 index(2); bool le(0, 1); return 2`.

Each step has a type, and names earlier steps by their numbers. Exported graphs hold this text.
"""

import functools
import re
from collections.abc import Sequence

from torch_tilescale.ops.expression import terms
from torch_tilescale.ops.expression.terms import CONSTANT, LEAVES, Number, Term, malformed

VERSION = "v1"
MOST_STEPS = 256

_STEP = re.compile(r"(\w+) (\w+)\(([^()]*)\)", re.ASCII)
_INTEGER = re.compile(r"-?\d{1,20}", re.ASCII)
_FLOAT = re.compile(r"-?(inf|nan|\d+(\.\d+)?(e[-+]\d+)?)", re.ASCII)


def write(results: Sequence[Term]) -> str:
    numbers = {term: str(number) for number, term in enumerate(terms.in_order(results))}
    steps = [
        f"{term.dtype} {term.op}({', '.join(map(numbers.__getitem__, term.args)) or term.literal})"
        for term in numbers
    ]
    return "; ".join([VERSION, *steps, f"return {', '.join(numbers[term] for term in results)}"])


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> tuple[Term, ...]:
    """The results. Raises ArgumentError for anything that `write` could not have written."""
    version, *steps = text.split("; ")
    if version != VERSION:
        raise malformed(f"it starts with {version[:20]!r}, and this release reads {VERSION}")
    if not steps or not (last := steps.pop()).startswith("return "):
        raise malformed("it does not end with `return`")
    if len(steps) > MOST_STEPS:
        raise malformed(f"it has {len(steps)} steps, and the most is {MOST_STEPS}")
    made: list[Term] = []
    for step in steps:
        made.append(_step(step, made))
    return _earlier(last.removeprefix("return "), made)


def _step(text: str, made: list[Term]) -> Term:
    if not (found := _STEP.fullmatch(text)):
        raise malformed(f"{text!r} is not a step")
    dtype, op, inside = found.groups()
    if op == CONSTANT:
        return terms.constant(dtype, _number(inside))
    if op in LEAVES and _INTEGER.fullmatch(inside):
        return terms.leaf(op, dtype, int(inside))
    return terms.apply(op, dtype, *_earlier(inside, made))


def _number(text: str) -> Number:
    if text in ("True", "False"):
        return text == "True"
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    raise malformed(f"{text!r} is not a number")


def _earlier(text: str, made: list[Term]) -> tuple[Term, ...]:
    parts = text.split(", ")
    if not all(_INTEGER.fullmatch(part) and 0 <= int(part) < len(made) for part in parts):
        raise malformed(f"{text!r} does not list earlier steps")
    return tuple(made[int(part)] for part in parts)
