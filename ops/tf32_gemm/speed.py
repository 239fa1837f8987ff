"""Where cuBLAS may be faster in TF32."""

from torch import Tensor


def why_slow(a: Tensor, b: Tensor, bias: Tensor | None = None) -> str | None:
    return "the TF32 kernel has not been timed against cuBLAS; the option force takes it"
