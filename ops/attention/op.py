"""Registers `torch.ops.tilescale.attention`, and the private ops that it runs on."""

import torch
from torch import Tensor

from torch_tilescale.ops import library
from torch_tilescale.ops.attention import autograd, calls, folding, results


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return results.new_out(q, v), results.new_statistics(q)


def _fake_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: object
) -> tuple[Tensor, Tensor, Tensor]:
    return results.new_gradient(q), results.new_gradient(k), results.new_gradient(v)


def _fake_marks(
    rule: str,
    inputs: list[Tensor],
    numbers: list[int],
    shape: list[int],
    is_causal: bool,
    device: torch.device,
) -> Tensor:
    return results.new_marks(rule, inputs, shape, device)


library.define_composite(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, bool is_causal=False, "
    "float? scale=None, float dropout_p=0.0) -> Tensor",
    folding.attention,
)
library.autocast_like_matmul("attention")

# Private, for the backend. A score is `cap * tanh(scale * q @ k / cap)`, and is then masked.
library.define_composite(
    "_capped_attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, bool is_causal, "
    "float? scale, float? cap, float dropout_p=0.0) -> Tensor",
    folding.capped_attention,
)

# Private: these trust that `attention` has checked and folded their operands. With no `rule`,
# `mask` is the user's, unexpanded, or comes from `_pack_mask`. With one, it comes from
# `_mark_tiles`, or is absent if the rule is only a band. See `rules`.
_SCORING = (
    "Tensor? seed, float dropout_p, Tensor? mask, bool is_causal, float? scale, float cap, "
    "str rule, Tensor[] inputs, SymInt[] numbers"
)
# A copy for backward to read. A compiler would make a `clone` again from its source, which may have
# been written to by then.
library.define(
    "_snapshot(Tensor mask) -> Tensor",
    lambda mask: mask.clone(memory_format=torch.contiguous_format),
    lambda mask: mask.new_empty(mask.shape),
)
library.define("_pack_mask(Tensor mask) -> Tensor", calls.pack_mask, results.new_packed_mask)
library.define(
    "_mark_tiles(str rule, Tensor[] inputs, SymInt[] numbers, SymInt[] shape, bool is_causal, "
    "Device device) -> Tensor",
    calls.mark_tiles,
    _fake_marks,
)
library.define(
    f"_attention_forward(Tensor q, Tensor k, Tensor v, {_SCORING})"
    " -> (Tensor out, Tensor statistics)",
    calls.forward,
    _fake_forward,
)
library.set_autograd("_attention_forward", autograd.differentiable_forward)

library.define(
    "_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor statistics, {_SCORING}) -> (Tensor dq, Tensor dk, Tensor dv)",
    calls.backward,
    _fake_backward,
)
library.set_autograd("_attention_backward", autograd.differentiable_backward)
