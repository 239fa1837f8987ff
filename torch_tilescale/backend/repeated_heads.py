"""Finds grouped K and V as they were before a model copied them for each query head."""

import operator

import torch
from torch import fx

from torch_tilescale._torch_private import is_known
from torch_tilescale.backend.candidate import called, value

_ALL = slice(None)
_NEW_AXIS = ((_ALL, _ALL, None), (_ALL, _ALL, None, _ALL), (_ALL, _ALL, None, _ALL, _ALL))
_COUNTS = (int, torch.SymInt)
_SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_MERGES = ("reshape", "view", "flatten")
_COPIES = ("contiguous", "clone")
_READ_ONLY = (
    *_MERGES,
    *_COPIES,
    *("expand", "getitem", "permute", "repeat_interleave", "size", "transpose", "unsqueeze"),
)


def before_repeat(repeated: fx.Node, q: fx.Node, attention: fx.Node) -> fx.Node:
    """The tensor of which `repeated` holds each head several times in a row, or `repeated`."""
    if value(repeated).dim() != 4 or value(q).dim() != 4:
        return repeated
    copy = repeated
    while called(copy) in _COPIES and (inner := _input(copy)):
        copy = inner
    found = _interleaved(copy) or _expanded(copy)
    if found is None:
        return repeated
    source, first = found
    before, after = value(source), value(repeated)
    fits = (
        before.dim() == 4
        and all(is_known(before.size(axis) == after.size(axis)) for axis in (0, 2, 3))
        and is_known(after.size(1) == value(q).size(1))
        and _nothing_writes(first, attention)
    )
    return source if fits else repeated


def _input(node: fx.Node) -> fx.Node | None:
    return node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None


def _interleaved(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    if called(node) != "repeat_interleave" or not (source := _input(node)):
        return None
    given = dict(zip(("input", "repeats", "dim"), node.args, strict=False)) | dict(node.kwargs)
    repeats = given.get("repeats")
    is_count = isinstance(value(repeats) if isinstance(repeats, fx.Node) else repeats, _COUNTS)
    return (source, node) if is_count and given.get("dim") in (1, -3) else None


def _expanded(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """`x[:, :, None].expand(batch, heads, repeats, length, size).reshape(...)`."""
    expand = _input(node) if called(node) in _MERGES else None
    while expand and called(expand) in _COPIES:
        expand = _input(expand)
    if not expand or called(expand) != "expand" or not (widened := _input(expand)):
        return None
    adds_axis = (widened.target is operator.getitem and widened.args[1] in _NEW_AXIS) or (
        called(widened) == "unsqueeze" and (*widened.args[1:], *widened.kwargs.values()) == (2,)
    )
    if not adds_axis or not (source := _input(widened)):
        return None
    narrow, wide = value(widened), value(expand)
    only_repeats = (
        narrow.dim() == wide.dim() == 5
        and all(is_known(narrow.size(axis) == wide.size(axis)) for axis in (0, 1, 3, 4))
        and value(node).dtype == wide.dtype  # `view` also takes a dtype.
    )
    return (source, widened) if only_repeats else None


def _nothing_writes(first: fx.Node, last: fx.Node) -> bool:
    """A write in between could reach the source and not its copy, or the reverse."""
    node = first
    while node is not last:
        is_scalar = isinstance(node.meta.get("example_value"), _SCALARS)
        if not (is_scalar or node.op == "placeholder" or called(node) in _READ_ONLY):
            return False
        node = node.next
    return True
