"""Runs attention's kernels on tensors of (batch, heads, length, size) that TMA can read."""

import functools
import importlib
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_tilescale._torch_private import example_size
from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.lowering.machine import H100, WGMMA_ROWS
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.attention import results
from torch_tilescale.ops.attention.variant import MOST_SPLITS, PACKED, Variant
from torch_tilescale.runtime.executable import dtype_name, layout_of
from torch_tilescale.runtime.family import Family

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program

# Queries by keys, for each width of head. A consumer's registers and the shared memory set them.
_FORWARD = {64: (128, 128), 128: (128, 128), 256: (128, 64)}
_FEW_QUERIES = {64: (64, 128), 128: (64, 128), 256: (64, 64)}
_BACKWARD = {64: (128, 128), 128: (64, 128), 256: (64, 64)}
_QUERIES = {64: (128, 128), 128: (128, 64), 256: (64, 32)}

# One kernel serves every length, so each is chosen for these.
_TYPICAL = {"batch": 8, "heads": 16, "key_heads": 16, "queries": 4096, "keys": 4096, "splits": 4}
_TYPICAL |= {"mask_batch": 8, "mask_heads": 1, "mask_rows": 4160, "mask_words": 128}
_TYPICAL |= {"lines": 32, "places": 33}
_LEAST_KEYS_A_SPLIT = 512


def _trace(name: str, arguments: tuple[object, ...], unaligned: tuple[str, ...]) -> "Program":
    from torch_tilescale.lowering.passes.fast_maths import use_fast_maths

    module, function = name.split(".")
    programs = importlib.import_module(f"{__package__}.programs_{module}")
    program = getattr(programs, f"{function}_program")(*arguments)
    # Weights are rounded to 16 bits, which hides what the fast exponential loses.
    return use_fast_maths(replace(program, unaligned=frozenset(unaligned)))


class Kernel:
    """The kernel of `programs_<module>.<function>_program(*arguments)`, named "module.function"."""

    def __init__(self, name: str, *arguments: object, unaligned: tuple[str, ...] = ()) -> None:
        trace = functools.partial(_trace, name, arguments, unaligned)
        self.family = Family([f"attention.{name}", repr(arguments), *unaligned], {"": trace})
        width = next((x.width for x in arguments if isinstance(x, Variant)), 0)
        self.sizes = _TYPICAL | {"dim": width, "value_dim": width}
        self.member = self.family.best(self.sizes)
        self.run = self.family.executable_of(self.member)


kernel = functools.cache(Kernel)


def _variant(q: Tensor, v: Tensor, mask: str | None, is_causal: bool, scale: float) -> Variant:
    width = next(w for w in _FORWARD if w >= max(q.size(-1), v.size(-1)))
    prescaled = scale <= 0 or mask not in (None, "bool", PACKED)
    return Variant(dtype_name(q.dtype), width, is_causal, mask, prescaled)


def _kind(mask: Tensor | None) -> str | None:
    return None if mask is None else dtype_name(mask.dtype)


def _plain(variant: Variant) -> Variant:
    """For the kernels that see no scores."""
    return Variant(variant.dtype, variant.width, causal=False, mask=None, prescaled=False)


def pack_mask(mask: Tensor, packed: Tensor) -> None:
    """`mask` is bool, and has a row for each query."""
    mask = (mask if mask.stride(-1) == 1 else mask.contiguous()).view(torch.uint8)
    unaligned = () if layout_of(mask).suits_tma else ("mask",)
    kernel("masks.pack", unaligned=unaligned).run(mask, packed)


def _mask_inputs(
    q: Tensor, k: Tensor, mask: Tensor | None, tile: tuple[int, int], keys_first: bool = False
) -> tuple[Tensor, Tensor]:
    """The mask, and the tiles worth visiting."""
    if mask is None or _kind(mask) != PACKED:
        nothing = q.new_empty(0)
        return nothing if mask is None else mask, nothing
    counts = ceildiv(q.size(2), tile[0]), ceildiv(k.size(2), tile[1])
    lines, others = counts[::-1] if keys_first else counts
    visits = mask.new_empty(*mask.shape[:2], lines, 1 + others)
    kernel("masks.visits", *tile, keys_first).run(mask, q.size(2), visits)
    return mask, visits


def _packs_heads(queries: int, variant: Variant) -> bool:
    """Whether the heads that share keys become the rows of one tile."""
    return queries == 1 and not variant.causal and variant.mask != PACKED


def forward_kernel(
    variant: Variant, batch: int, heads: int, queries: int, keys: int
) -> tuple[Kernel, tuple[int, int], int]:
    """The kernel, its tile, and the number of shares into which it splits the keys."""
    if queries > WGMMA_ROWS:
        return (
            kernel("forward.forward", variant, *_FORWARD[variant.width]),
            _FORWARD[variant.width],
            1,
        )
    tile = _FEW_QUERIES[variant.width]
    splits = min(H100.multiprocessors // (batch * heads), keys // _LEAST_KEYS_A_SPLIT, MOST_SPLITS)
    if splits < 2 or variant.causal or variant.mask == PACKED:
        return kernel("forward.forward", variant, *tile), tile, 1
    return kernel("forward.decode", variant, *tile, unaligned=("parts_lse",)), tile, splits


def describe(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> KernelSpec:
    """The main kernel of the public op's forward pass. It takes fake tensors too."""
    (batch, heads, queries, dim), (_, key_heads, keys, _), (*_, value_dim) = (
        [max(example_size(size) or 1, 1) for size in tensor.shape] for tensor in (q, k, v)
    )
    kind = PACKED if mask is not None and results.is_worth_packing(mask, q) else _kind(mask)
    variant = _variant(q, v, kind, is_causal, 1.0 if scale is None else scale)
    if _packs_heads(queries, variant):
        heads, queries = key_heads, heads // key_heads
    chosen, _, splits = forward_kernel(variant, batch, heads, queries, keys)
    sizes = {"batch": batch, "heads": heads, "key_heads": key_heads, "splits": splits}
    sizes |= {"queries": queries, "keys": keys, "dim": dim, "value_dim": value_dim}
    return chosen.family.describe(chosen.member, chosen.sizes | sizes)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The result, and each row's log-sum-exp. `mask` is packed, or has the scores' shape."""
    variant = _variant(q, v, _kind(mask), is_causal, scale)
    both = out, lse = results.new_out(q, v), results.new_lse(q)
    if _packs_heads(q.size(2), variant):
        q, out, lse = (t.unflatten(1, (k.size(1), -1)).squeeze(3) for t in (q, out, lse))
        mask = None if mask is None else mask.unflatten(1, (k.size(1), -1)).squeeze(3)
    batch, heads, queries, _ = q.shape
    chosen, tile, splits = forward_kernel(variant, batch, heads, queries, k.size(2))
    inputs = (q, k, v, *_mask_inputs(q, k, mask, tile), scale)
    if splits == 1:
        chosen.run(*inputs, out, lse)
        return both
    parts = q.new_empty(batch, heads, splits, queries, v.size(-1), dtype=torch.float32)
    parts_lse = q.new_empty(parts.shape[:-1], dtype=torch.float32)
    chosen.run(*inputs, parts, parts_lse)
    kernel("forward.combine", _plain(variant)).run(parts, parts_lse, out, lse)
    return both


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Blocks add to dQ in whatever order they finish, unless `deterministic`."""
    variant = _variant(q, v, _kind(mask), is_causal, scale)
    # TMA reads these, so each row starts on 16 bytes.
    padded = lse.new_empty(2, *q.shape[:2], ceildiv(q.size(2), 4) * 4)
    shift, delta = padded[..., : q.size(2)]
    kernel("backward.prepare", _plain(variant)).run(grad, out, lse, shift, delta)
    dq, dk, dv = map(results.new_gradient, (q, k, v))

    def inputs(tile: tuple[int, int], keys_first: bool) -> tuple[object, ...]:
        return (q, k, v, *_mask_inputs(q, k, mask, tile, keys_first), scale, grad, shift, delta)

    # The widest heads leave no registers for dQ beside dK and dV.
    with_dq = not deterministic and variant.width < max(_BACKWARD)
    dq_sum = q.new_zeros(q.shape, dtype=torch.float32) if with_dq else q.new_empty(0)
    tile = _BACKWARD[variant.width]
    kernel("backward.backward", variant, *tile, with_dq).run(*inputs(tile, True), dk, dv, dq_sum)
    if with_dq:
        kernel("backward.round", _plain(variant)).run(dq_sum, scale, dq)
    else:
        tile = _QUERIES[variant.width]
        kernel("backward.queries", variant, *tile).run(*inputs(tile, False), dq)
    return dq, dk, dv
