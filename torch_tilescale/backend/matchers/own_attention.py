"""Attention's own ops in an ATen graph, so that the report names the kernels that will run."""

import torch
from torch import fx

from torch_tilescale.backend.candidate import Call, Candidate, dtype_name, shape_text, value
from torch_tilescale.ops.attention import calls

ops = torch.ops.tilescale


def match(node: fx.Node) -> Candidate | None:
    if node.target == ops._attention_forward.default:
        (q, k, _, mask, is_causal, *_), describe = node.args, calls.describe_forward
    else:
        return None
    facts = [f"attention {dtype_name(value(q).dtype)} {shape_text(value(q))}"]
    facts[0] += f" on {shape_text(value(k))}"
    facts += ["causal"] * bool(is_causal) + ["masked"] * (mask is not None)
    return Candidate((node,), ", ".join(facts), Call("attention", node.args, describe, made=True))
