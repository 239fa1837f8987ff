"""Dynamo's graphs and state."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import fx

FUSED_ENCODER_LAYER = torch._transformer_encoder_layer_fwd


def is_whole_function(module: fx.GraphModule, function: Callable[..., Any]) -> bool:
    """Whether the graph that Dynamo is compiling holds all of `function`, with no break."""
    reason: Any = module.compile_subgraph_reason
    root = torch._guards.TracingContext.get().traced_code[0]
    return root is function.__code__ and not reason.graph_break


@contextlib.contextmanager
def scratch_dynamo_state() -> Iterator[None]:
    """What is compiled inside neither makes later sizes dynamic nor uses up recompiles.

    Dynamo can only forget a function's graphs all together, so one that had some keeps them all.
    """
    from torch._dynamo import config, convert_frame, eval_frame, pgo

    def compiled_code() -> dict[int, CodeType]:
        seen = (reference() for reference in convert_frame.input_codes.seen)
        return {id(c): c for c in seen if c and eval_frame._debug_get_cache_entry_list(c)}

    before, sizes_seen = compiled_code(), pgo._CODE_STATE
    pgo._CODE_STATE = collections.defaultdict(pgo.CodeState)
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield
    finally:
        pgo._CODE_STATE = sizes_seen
        for identity, code in compiled_code().items():
            if identity not in before:
                torch._C._dynamo.eval_frame.reset_code(code)
