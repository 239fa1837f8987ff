"""Runs the private ops on real tensors, handing the kernels only what they can read.

The kernels are imported on first use, to keep `import torch_tilescale` quick.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_tilescale.lowering.launch import ALIGNMENT
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.attention import results
from torch_tilescale.ops.attention.scoring import Scoring, of_rule, scoring_of
from torch_tilescale.runtime.binding import Layout
from torch_tilescale.runtime.executable import layout_of


def forward(q: Tensor, k: Tensor, v: Tensor, *scoring: Any) -> tuple[Tensor, Tensor]:
    from torch_tilescale.ops.attention import kernels

    if any_empty(q, k, v):
        out, statistics = results.new_out(q, v).zero_(), results.new_statistics(q).fill_(-math.inf)
    else:
        q, k, v = map(_readable, (q, k, v))
        out, statistics = kernels.forward(q, k, v, _readable_scoring(q, k, scoring))
    # Autograd would refuse in-place changes to a view that was made inside an op.
    return out.detach(), statistics.detach()


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, statistics: Tensor, *scoring: Any
) -> tuple[Tensor, Tensor, Tensor]:
    from torch_tilescale.ops.attention import kernels

    if any_empty(q, k, v):
        dq, dk, dv = (results.new_gradient(operand).zero_() for operand in (q, k, v))
    else:
        grad, q, k, v, out = map(_readable, (grad, q, k, v, out))
        # Read here and not passed in, or a compiled graph would keep the value it was traced with.
        deterministic = torch.are_deterministic_algorithms_enabled()
        dq, dk, dv = kernels.backward(
            grad, q, k, v, out, statistics, _readable_scoring(q, k, scoring), deterministic
        )
    return dq.detach(), dk.detach(), dv.detach()


def mark_tiles(
    rule: str,
    inputs: list[Tensor],
    numbers: list[int],
    shape: list[int],
    is_causal: bool,
    device: torch.device,
) -> Tensor:
    from torch_tilescale.ops.attention import kernels

    marks = results.new_marks(rule, inputs, shape, device)
    if math.prod(shape):
        scoring = of_rule(rule, inputs, numbers, shape, is_causal)
        kernels.mark_tiles(scoring, results.varies_by_query(rule, inputs), shape[2:], marks)
    return marks


def pack_mask(mask: Tensor) -> Tensor:
    from torch_tilescale.ops.attention import kernels

    packed = results.new_packed_mask(mask)
    if mask.numel():
        kernels.pack_mask(mask, packed)
    return packed


def any_empty(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return not (q.numel() and k.numel() and v.numel())


def _readable(tensor: Tensor) -> Tensor:
    if _suits_tma(layout_of(tensor)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=1024)
def _suits_tma(layout: Layout) -> bool:
    return layout.suits_tma


def _readable_scoring(q: Tensor, k: Tensor, arguments: tuple[Any, ...]) -> Scoring:
    scoring = scoring_of(q, k, *arguments)
    tiles = scoring.tiles
    if tiles is None or _suits_tma(layout_of(tiles)):
        return scoring
    *leading, keys = tiles.shape
    step = ALIGNMENT // tiles.element_size()
    padded = tiles.new_empty(*leading, ceildiv(keys, step) * step)
    return scoring._replace(tiles=padded[..., :keys].copy_(tiles))
