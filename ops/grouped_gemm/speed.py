"""Where torch's grouped kernel may be faster."""

from torch import Tensor


def why_slow(a: Tensor, b: Tensor, offs: Tensor) -> str | None:
    return "the grouped kernel has not been timed against torch's; the option force takes it"
