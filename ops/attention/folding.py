"""The public op: folds SDPA's shapes into (batch, heads, length, head size), and back.

It is written in torch's own ops, so autograd sums the gradient of whatever was broadcast.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_tilescale._torch_private import is_certain, is_known
from torch_tilescale.ops.attention import rules
from torch_tilescale.ops.attention.shapes import HEAD_SIZE_STEP, check, check_numbers, heads_of
from torch_tilescale.ops.attention.variant import BLOCK
from torch_tilescale.ops.library import is_recorded
from torch_tilescale.runtime.executable import dtype_name

_ops = torch.ops.tilescale


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    return capped_attention(q, k, v, attn_mask, is_causal, scale, None, dropout_p)


def capped_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    cap: float | None,
    dropout_p: float = 0.0,
) -> Tensor:
    batch, heads, kv_heads, rank = check(q, k, v, attn_mask, scale)
    check_numbers(cap, dropout_p)
    if is_known(q.shape[-1] == 0):  # Every score is an empty sum, and the result is not empty.
        q, k = pad(q, (0, HEAD_SIZE_STEP)), pad(k, (0, HEAD_SIZE_STEP))
    q, k, v = _fold(q, batch, heads), _fold(k, batch, kv_heads), _fold(v, batch, kv_heads)
    if attn_mask is not None and attn_mask.dim() > 3 and len(batch) > 1:
        attn_mask = _fold_mask(attn_mask, batch)
    mask, rule, inputs = _prepare_mask(attn_mask, q, k, is_recorded(q, k, v))
    # Drawn by torch's own op, the seed follows its generator through graphs and checkpoints.
    seed = torch.randint(2**62, (1,), device=q.device) if dropout_p else None
    scoring = (seed, dropout_p, mask, is_causal, scale, cap or 0.0, rule, inputs, ())
    out: Tensor = _ops._attention_forward.default(q, k, v, *scoring)[0]
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def has_many_queries(q: Tensor) -> bool:
    """A few read their mask as it is, which costs less than any pass over it."""
    few = q.shape[-2] <= BLOCK
    return not (few if isinstance(few, bool) else is_certain(few))


def _prepare_mask(
    mask: Tensor | None, q: Tensor, k: Tensor, is_saved: bool
) -> tuple[Tensor | None, str, list[Tensor]]:
    """The private op's mask, rule and inputs. A single row or column never becomes a square."""
    if mask is None:
        return None, "", []
    mask = mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
    many, is_boolean = has_many_queries(q), mask.dtype == torch.bool
    is_square = not (is_known(mask.size(2) == 1) or is_known(mask.size(3) == 1))
    if many and is_square and is_boolean:
        return _ops._pack_mask.default(mask), "", []
    own = _ops._snapshot.default(mask) if is_saved and is_boolean else mask  # As SDPA's is.
    if is_square or not many:
        return own, "", []
    rule, shape = rules.reading(dtype_name(own.dtype)), [*own.shape[:2], q.size(2), k.size(2)]
    return _ops._mark_tiles.default(rule, [own], [], shape, False, own.device), rule, [own]


def _fold(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    own_heads = heads_of(tensor)
    has_heads = is_known(own_heads == heads)
    if has_heads and tensor.dim() == 4 and len(batch) == 1 and is_known(tensor.size(0) == batch[0]):
        return tensor
    if not has_heads and not is_known(own_heads == 1):
        tensor = tensor.repeat_interleave(heads // own_heads, dim=-3)
    return tensor.expand(*(batch or (1,)), heads, *tensor.shape[-2:]).flatten(0, -4)


def _fold_mask(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Leaves the last three dimensions unexpanded, since flattening may copy."""
    if not all(is_known(size == 1) for size in mask.shape[:-3]):
        mask = mask.expand(*batch, *mask.shape[-3:])
    return mask.flatten(0, -4)
