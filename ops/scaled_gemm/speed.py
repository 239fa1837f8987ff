"""Where torch's fp8 kernels may be faster."""

from typing import Any


def why_slow(*args: Any) -> str | None:
    return "the fp8 kernel has not been timed against torch's; the option force takes it"
