"""The facts that are compiled into an attention kernel."""

from dataclasses import dataclass

MOST_SPLITS = 32

# A packed mask has a bit for each score and a mark for each square block. TMA moves its words in
# groups of 16 bytes.
PACKED = "int32"
WORD, GROUP_WORDS, BLOCK = 32, 4, 64
GROUP_KEYS = WORD * GROUP_WORDS


@dataclass(frozen=True)
class Variant:
    """`width` is a tile's head size, which may exceed the tensors'. `mask` is the mask's dtype.

    With `prescaled`, scores are scaled before the softmax sees them. That costs an instruction,
    and is needed for an additive mask or a scale that is not positive.
    """

    dtype: str
    width: int
    causal: bool
    mask: str | None
    prescaled: bool
