"""The `torch.ops.tilescale` namespace, and what its ops have in common."""

from collections.abc import Callable
from typing import Any

import torch

from torch_tilescale._torch_private import call_below_autocast

# Plain `define` and `impl` cost a few microseconds a call; `torch.library.custom_op` costs tens.
LIBRARY: Any = torch.library.Library("tilescale", "DEF")

_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = LIBRARY.define(schema, tags=_TAGS)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilescale::{name}", fake, lib=LIBRARY)


def autocast_like_matmul(name: str) -> None:
    """Under autocast, cast the op's tensors to autocast's dtype, whichever that is at the time."""
    op = getattr(torch.ops.tilescale, name).default

    def kernel_for(device_type: str) -> Callable[..., Any]:
        return lambda *args: call_below_autocast(op, *(_cast(arg, device_type) for arg in args))

    LIBRARY.impl(name, kernel_for("cpu"), "AutocastCPU")
    LIBRARY.impl(name, kernel_for("cuda"), "AutocastCUDA")


def _cast(value: object, device_type: str) -> object:
    if (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and value.device.type == device_type
    ):
        return value.to(torch.get_autocast_dtype(device_type))
    return value
