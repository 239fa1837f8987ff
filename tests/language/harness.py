"""Short ways to run a tile program, and to look at it or at its errors."""

import contextlib
import linecache

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.errors import CompileError


def run(program, device, *args, **options):
    """Call the kernel on `device`, and leave its results in the CPU tensors that were given."""
    moved = [_moved(arg, device) if isinstance(arg, torch.Tensor) else arg for arg in args]
    kernel = ts.compile(program, **options)
    kernel(*moved)
    for arg, result in zip(args, moved, strict=True):
        if result is not arg:
            arg.untyped_storage().copy_(result.untyped_storage())
    return kernel


def _moved(tensor, device):
    """A view keeps its strides and its offset, and the memory around it."""
    if device == "cpu":
        return tensor
    storage = tensor.untyped_storage().to(device=torch.device(device))
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def after(step, program):
    """The program just after this pass. Every pass runs, with the IR validated between them."""
    pipeline.lower(program, validating=True)
    return pipeline.run(program, pipeline.PASSES[: pipeline.PASSES.index(step) + 1])


def compile_body(body, threads=128, **options):
    """A kernel of one block that runs `body` on a tensor of 8 x 8 floats."""

    @T.prim_func
    def kernel(X: T.Tensor((8, 8))):
        with T.Kernel(1, threads=threads):
            T.macro(body)(X)

    return ts.compile(kernel, **options)


def integers(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products every type here holds exactly."""
    return torch.randint(-4, 5, shape).to(dtype)


def assert_equal(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def refused(message):
    """Expect an error that matches, and that points at the line that ends in `# here`."""
    with pytest.raises(CompileError, match=message) as caught:
        yield
    lines = [linecache.getline(place.file, place.line) for place in caught.value.locations]
    assert any(line.rstrip().endswith("# here") for line in lines), str(caught.value)
