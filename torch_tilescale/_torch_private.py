"""Every use of a private torch name, so that a new torch breaks one file.

The ops import this, so it must import quickly: name Dynamo and Inductor inside functions only.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

# Streams and memory


def raw_stream_getter() -> Callable[[int], int]:
    """A function from a GPU's index to its current CUstream. CPU builds have none."""
    return torch._C._cuda_getCurrentRawStream


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """A function that makes such a tensor, uninitialized, without the dispatcher's cost."""
    guards: Any = torch._C._dynamo.guards
    arguments = (tuple(shape), tuple(strides), dtype)  # A torch.Size would be refused.
    if device.type == "cpu":
        return functools.partial(guards._empty_strided_cpu, *arguments)
    on_current_device: Callable[[], torch.Tensor] = functools.partial(
        guards._empty_strided_cuda, *arguments
    )
    if torch.cuda.device_count() == 1:
        return on_current_device
    current_device, index = torch._C._cuda_getDevice, device.index

    def allocate() -> torch.Tensor:
        if current_device() == index:
            return on_current_device()
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


# The dispatcher

KeySet = torch._C.DispatchKeySet
_Key = torch._C.DispatchKey
_AFTER_AUTOGRAD: KeySet = torch._C._after_autograd_keyset  # type: ignore[attr-defined]
_AUTOCAST = KeySet(_Key.AutocastCPU) | KeySet(_Key.AutocastCUDA)
_plain_key_sets: dict[int, bool] = {}


def only_backend_remains(keys: KeySet) -> bool:
    """Whether the CPU or CUDA kernel comes straight after autograd: no mode, subclass or view bit."""
    bits = keys.raw_repr()
    plain = _plain_key_sets.get(bits)
    if plain is None:
        rest = (keys & _AFTER_AUTOGRAD).remove(_Key.ADInplaceOrView)
        plain = _plain_key_sets[bits] = rest.highestPriorityTypeId() in (_Key.CPU, _Key.CUDA)
    return plain


def call_below_autograd(op: Any, keys: KeySet, *args: object) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _AFTER_AUTOGRAD, *args)


def call_below_autocast(op: Any, *args: object) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*args)


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


# Fake tensors and symbolic sizes


def has_memory(tensor: torch.Tensor) -> bool:
    """False for fake and meta tensors."""
    from torch._subclasses.fake_tensor import is_fake

    return not (tensor.is_meta or is_fake(tensor))


def is_known(condition: bool | torch.SymBool) -> bool:
    """The condition, or False if it depends on a tensor's data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_expected(condition: bool | torch.SymBool) -> bool:
    """The condition, or True, with a check at run time, if it depends on a tensor's data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import expect_true

    return expect_true(condition)


def example_size(size: int | torch.SymInt) -> int | None:
    """The value that a size had when traced, with no guard. None if it depends on data."""
    if isinstance(size, int):
        return size
    hint = size.node.hint
    return None if hint is None else int(hint)
