"""Fake tensors and symbolic sizes."""

import torch


def has_memory(tensor: torch.Tensor) -> bool:
    """False for fake and meta tensors."""
    from torch._subclasses.fake_tensor import is_fake

    return not (tensor.is_meta or is_fake(tensor))


def is_tracing() -> bool:
    """Whether a tracer other than Dynamo is running this code, such as export or AOTAutograd."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def is_plain_fake(tensor: torch.Tensor) -> bool:
    """False where it stands for a subclass, or for a tensor inside a `torch.func` transform."""
    from torch._subclasses.fake_tensor import FakeTensor

    return type(tensor) is FakeTensor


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


def is_certain(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds for every value of its sizes. Adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def example_size(size: int | torch.SymInt) -> int | None:
    """The value that a size had when traced, with no guard. None if it depends on data."""
    if isinstance(size, int):
        return size
    hint = size.node.hint
    return None if hint is None else int(hint)


def depends_on_data(tensor: torch.Tensor) -> bool:
    """Whether one of its sizes or strides does, or its offset."""
    return None in map(example_size, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))


def guessed_size(size: int | torch.SymInt, guess: int) -> int:
    """As `example_size`, with `guess` for each number that depends on data, or the nearest that
    tracing has allowed it. Sizes that were found to be equal get equal values."""
    if (known := example_size(size)) is not None:
        return known
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    assert isinstance(size, torch.SymInt)
    expression, shapes = size.node.expr, size.node.shape_env
    limits = {symbol: shapes.var_to_range[symbol] for symbol in free_unbacked_symbols(expression)}
    guesses = {symbol: min(max(guess, each.lower), each.upper) for symbol, each in limits.items()}
    return int(expression.subs({**shapes.backed_var_to_val, **guesses}))
