"""The fake tensors and constants of an ATen graph."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx


def fake_mode_of(tensor: Any) -> AbstractContextManager[object]:
    mode: AbstractContextManager[object] = tensor.fake_mode
    return mode


def literal_of(lifted: fx.Node) -> bool | int | float | None:
    """The number in `torch.tensor(number)`, which a graph holds as a copy of an attribute."""
    from torch._subclasses.fake_tensor import is_fake
    from torch.utils._python_dispatch import _disable_current_modes

    (source,) = lifted.all_input_nodes
    found = getattr(lifted.graph.owning_module, str(source.target), None)
    if source.op != "get_attr" or not isinstance(found, torch.Tensor) or is_fake(found):
        return None
    with _disable_current_modes():
        return found.item() if found.numel() == 1 else None
