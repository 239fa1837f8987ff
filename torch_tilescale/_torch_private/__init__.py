"""Every use of a private torch name, so that a new torch breaks one folder.

The ops import this, so it must import quickly: name Dynamo and Inductor inside functions only.
"""

from torch_tilescale._torch_private.calls import (
    KeySet,
    allocator,
    call_below_autocast,
    call_below_autograd,
    has_autocast_rule,
    hide_from_dynamo,
    in_forward_mode_ad,
    only_backend_remains,
    pause_gpu,
    raw_stream_getter,
    set_deterministic,
    stop_dynamo,
)
from torch_tilescale._torch_private.tracing import (
    depends_on_data,
    example_size,
    guessed_size,
    has_memory,
    is_certain,
    is_expected,
    is_known,
    is_plain_fake,
    is_tracing,
)

__all__ = [
    "KeySet",
    "allocator",
    "call_below_autocast",
    "call_below_autograd",
    "depends_on_data",
    "example_size",
    "guessed_size",
    "has_autocast_rule",
    "has_memory",
    "hide_from_dynamo",
    "in_forward_mode_ad",
    "is_certain",
    "is_expected",
    "is_known",
    "is_plain_fake",
    "is_tracing",
    "only_backend_remains",
    "pause_gpu",
    "raw_stream_getter",
    "set_deterministic",
    "stop_dynamo",
]
