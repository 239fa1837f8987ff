"""What is compiled into an fp8 kernel."""

from dataclasses import dataclass
from typing import NamedTuple

# The side of a block that shares a scale, and how much of K one step of the loop takes.
BLOCK = 128


class Scaling(NamedTuple):
    """An operand's lines are the rows of `a` or the columns of `b`. Its scales are a matrix with a
    column for each line if `by_line`, and otherwise for each block of lines, or one for all. It
    has a row for each block of K if `by_step`, and otherwise one."""

    by_line: bool
    by_step: bool


@dataclass(frozen=True)
class Variant:
    """`a` is stored as `(M, K)` and `b` as `(N, K)`. With `promoted`, each step's products are
    added in ordinary float32: the tensor cores keep fewer bits of an fp8 sum."""

    a_dtype: str
    b_dtype: str
    out_dtype: str
    bias_dtype: str | None
    scale_a: Scaling
    scale_b: Scaling
    promoted: bool
    aligned_output: bool
