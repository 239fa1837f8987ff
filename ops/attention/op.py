"""Registers `torch.ops.tilescale.attention`, and the private ops that it runs on."""

from torch import Tensor

from torch_tilescale.ops import library
from torch_tilescale.ops.attention import autograd, calls, folding, results


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return results.new_out(q, v), results.new_lse(q)


def _fake_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: object
) -> tuple[Tensor, Tensor, Tensor]:
    return results.new_gradient(q), results.new_gradient(k), results.new_gradient(v)


library.define_composite(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, bool is_causal=False, "
    "float? scale=None) -> Tensor",
    folding.attention,
)
library.autocast_like_matmul("attention")

# Private: these trust that `attention` has checked and folded their operands. The mask is still
# unexpanded, or if int32, comes from `_pack_mask`. `lse` is each query's log-sum-exp.
library.define("_pack_mask(Tensor mask) -> Tensor", calls.pack_mask, results.new_packed_mask)
library.define(
    "_attention_forward(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale)"
    " -> (Tensor out, Tensor lse)",
    calls.forward,
    _fake_forward,
)
library.set_autograd("_attention_forward", autograd.differentiable_forward)

library.define(
    "_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    "Tensor? mask, bool is_causal, float? scale) -> (Tensor dq, Tensor dk, Tensor dv)",
    calls.backward,
    _fake_backward,
)
library.set_autograd("_attention_backward", autograd.differentiable_backward)
