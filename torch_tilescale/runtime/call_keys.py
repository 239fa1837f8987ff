"""Dictionary keys for a call's arguments. None stands for a call that must not be remembered."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from torch_tilescale.language.values import Value

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _Changeable(Exception):
    """A value that may change while its key does not."""


def frozen(value: object) -> Hashable | None:
    """A key for compile-time values."""
    try:
        key: Hashable = _frozen(value)
    except _Changeable:
        return None
    return key


def call_key(
    args: Sequence[Any], kwargs: Mapping[str, Any], run_time: Collection[int | str]
) -> Hashable | None:
    """Of the arguments whose places or names are in `run_time`, only the layouts count."""
    try:
        return tuple(
            [
                (place, _layout(value) if place in run_time else _frozen(value))
                for place, value in (*enumerate(args), *kwargs.items())
            ]
        )
    except _Changeable:
        return None


def _layout(value: object) -> object:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        if type(value) not in _PLAIN_TENSORS:  # A fake tensor's sizes may be symbols.
            raise _Changeable
        return value.shape, value.stride(), value.dtype, value.device
    return type(value) if isinstance(value, int | float) else _frozen(value)


def _frozen(value: Any) -> Any:
    kind = type(value)
    if kind is int or value is None:
        return value
    if isinstance(value, tuple | list):
        return kind, *map(_frozen, value)
    if isinstance(value, dict):
        return kind, *((_frozen(key), _frozen(item)) for key, item in value.items())
    if isinstance(value, float | Value):  # Zeros differ in sign, and `==` on a Value is a formula.
        return kind, repr(value)
    if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat) or not isinstance(
        value, Hashable
    ):
        raise _Changeable
    return kind, value
