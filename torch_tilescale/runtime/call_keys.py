"""Dictionary keys for a call's arguments. None stands for a call that must not be remembered."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_tilescale.language.values import Value

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# Zeros differ in sign, and `==` on a Value is a formula.
_BY_TEXT = (float, np.floating, Value)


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
    if isinstance(value, frozenset):
        return kind, frozenset(map(_frozen, value))
    if isinstance(value, dict):
        return kind, *((_frozen(key), _frozen(item)) for key, item in value.items())
    if isinstance(value, _BY_TEXT):
        return kind, repr(value)
    if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat):
        raise _Changeable
    try:
        hash(value)
    except TypeError:
        raise _Changeable from None
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:  # It takes 1 for 1.0.
        return kind, value, *(_frozen(getattr(value, f.name)) for f in dataclasses.fields(kind))
    return kind, value
