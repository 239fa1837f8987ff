"""The facts that are compiled into an attention kernel."""

from typing import NamedTuple

MOST_SPLITS = 32

# A packed mask has a bit for each score and a mark for each square block. TMA moves its words in
# groups of 16 bytes.
PACKED = "int32"
WORD, GROUP_WORDS, BLOCK = 32, 4, 64
GROUP_KEYS = WORD * GROUP_WORDS

# Dropout's probability is rounded to this many bits.
DRAW_BITS = 16

# Which diagonals a query sees: those up to the main one, or a range given at run time.
CAUSAL, WINDOW = "causal", "window"


class Input(NamedTuple):
    """A tensor that a rule reads, and whether it varies along the queries and the keys."""

    dtype: str
    by_query: bool
    by_key: bool


class Rule(NamedTuple):
    """An expression that gives each element of a mask, with its tensors and count of numbers."""

    text: str
    inputs: tuple[Input, ...]
    numbers: int


class Mask(NamedTuple):
    """A mask is a band of diagonals, and then either a tensor read by tiles, or a rule.

    `tiles` is that tensor's dtype: PACKED, or a float's for a bias. With `listed`, each line of
    tiles has a list of those worth visiting.
    """

    band: str | None = None
    tiles: str | None = None
    rule: Rule | None = None
    listed: bool = False


class Variant(NamedTuple):
    """`width` is a tile's head size, which may exceed the tensors'.

    With `prescaled`, scores are scaled before the softmax sees them. That costs an instruction,
    and is needed for an additive mask, a cap, or a scale that is not positive.
    """

    dtype: str
    width: int
    mask: Mask = Mask()
    prescaled: bool = False
    capped: bool = False
    drops: bool = False
