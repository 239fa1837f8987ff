"""Compares a kernel's results with a reference's, allowing a share of them to differ."""

from collections.abc import Sequence
from typing import Any

import torch


def torch_assert_close(
    a: torch.Tensor,
    b: torch.Tensor,
    rtol: float = 0.01,
    atol: float = 0.001,
    max_mismatched_ratio: float = 0.001,
    *,
    equal_nan: bool = True,
    base_name: str = "the first",
    ref_name: str = "the second",
) -> None:
    """Raise AssertionError if more than that share of `a` is over `atol + rtol * |b|` from `b`."""
    if a.shape != b.shape:
        raise AssertionError(
            f"Shapes differ: {base_name} has {tuple(a.shape)}, and {ref_name} {tuple(b.shape)}."
        )
    common = _exact_type(a.dtype, b.dtype)
    a, b = a.detach().to(common), b.detach().to(a.device, common)
    wrong = ~torch.isclose(a, b, rtol, atol, equal_nan)
    if (count := int(wrong.sum())) > max_mismatched_ratio * a.numel():
        first = tuple(int(i) for i in torch.unravel_index(wrong.byte().argmax(), a.shape))
        raise AssertionError(
            f"{count} of {a.numel()} elements differ (rtol={rtol}, atol={atol}), and a share of "
            f"{max_mismatched_ratio} may. At {first}, {base_name} has {a[first].item()} and "
            f"{ref_name} has {b[first].item()}."
        )


def _exact_type(*dtypes: torch.dtype) -> torch.dtype:
    narrow = all(dtype.is_floating_point and dtype.itemsize <= 4 for dtype in dtypes)
    return torch.float32 if narrow else torch.float64


def as_list(results: Any) -> Sequence[Any]:
    return [] if results is None else results if isinstance(results, list | tuple) else [results]
