"""Functions that are themselves the kernel, and programs of several launches."""

import re

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale import ArgumentError, ProgramError


@ts.jit
def axpy(x, y, factor: T.float32 = 2.0, block=32):
    rows = T.dynamic("rows")
    width = T.const("width")
    assert width % 4 == 0 and min(width, 8) > 0  # These need the real size.
    shape = [rows]
    shape.append(width)
    x: T.Tensor(shape, x.dtype)
    y: T.Tensor[[rows, width], T.float32]
    out = T.empty(shape, T.float32)
    with T.Kernel(T.ceildiv(rows, block)) as b:
        for i, j in T.Parallel(block, width):
            out[b * block + i, j] = factor * x[b * block + i, j] + y[b * block + i, j]
    return out


def pair(rows, width=8, device="cpu"):
    return torch.randn(rows, width, device=device), torch.randn(rows, width, device=device)


def test_a_call_runs_the_kernel_and_specializes_on_constants_alone(device):
    x, y = pair(40, device=device)
    torch.testing.assert_close(axpy(x, y), 2 * x + y)
    torch.testing.assert_close(axpy(y=y[:3], x=x[:3], factor=-1), y[:3] - x[:3])
    kernel = axpy.compile(x, y)
    assert kernel is axpy.compile(*pair(5), 7.0)
    assert kernel is not axpy.compile(*pair(5, 4)) and kernel is not axpy.compile(x, y, block=16)
    torch.testing.assert_close(kernel(x, y, 3.0), 3 * x + y)


def test_a_tensor_may_give_its_own_dtype():
    x, y = pair(4)
    torch.testing.assert_close(axpy(x.half(), y), 2 * x.half().float() + y)


@ts.jit
def reverse(x, unused=None):
    n = T.const("n")
    x: T.Tensor(n, T.int32)
    if unused is not None:
        unused: T.Tensor(n, T.int32)
    first, second = T.empty(n, dtype=T.int32), T.empty((n,), "int32")
    with T.Kernel(1):
        for i in T.Parallel(n):
            first[i] = x[i]
            second[i] = x[n - 1 - i]
    return second, first


def test_constants_by_name_and_placeholders_need_no_tensors():
    x = torch.arange(6, dtype=torch.int32)
    for kernel in (
        reverse.compile(n=6),
        reverse.compile(T.Tensor(6, T.int32)),
        *reverse.par_compile([{"n": 6}]),
        ts.compile(reverse.get_tir(n=6)),
    ):
        backward, forward = kernel(x)
        assert torch.equal(backward, x.flip(0)) and torch.equal(forward, x)
    assert reverse.get_kernel_source(n=6) == ts.lower(reverse.get_tir(n=6)).kernel_source
    assert [each.name for each in ts.explain(reverse, x).kernels] == ["reverse_kernel"]


def test_numbers_may_be_sizes_and_strides_constants(device):
    @ts.jit
    def head(x, count):
        n, step = T.const("n, step")
        count: T.int32
        x: T.StridedTensor[[n], [step], T.float32]
        out = T.empty(count)
        with T.Kernel(count, threads=32) as b:
            for _ in T.Parallel(1):
                out[b] = x[b] + count
        return out

    x = torch.randn(12, device=device)[::2]
    for count in (0, 2, 5):
        assert torch.equal(head(x, count), x[:count] + count)
    with pytest.raises(ArgumentError, match="count is -1; as a size, it cannot be negative"):
        head(x, -1)


def test_bad_calls_are_refused_before_the_launch():
    x, y = pair(4)
    axpy(x, y)
    for args, kwargs, message in [
        (
            (x, y[:3]),
            {},
            r"y has shape \(3, 8\); it must be \(4, 8\) \(rows = 4 from x.shape\[0\]\)",
        ),
        ((x, y.double()), {}, "y is float64; it must be float32"),
        ((x, y.T.contiguous().T), {}, r"y has strides \(1, 4\); its stride\(0\) must be 8"),
        ((x, y.to("meta")), {}, "y is on meta"),
        ((x, y.to_sparse()), {}, "y has layout torch.sparse_coo"),
        ((x[0], y), {}, r"x has shape \(8,\); it needs a dimension 1, for width"),
        ((x.numpy(), y), {}, "x is a ndarray; it must be a dense tensor"),
        ((x, y, "two"), {}, "factor is a str; it must be a number"),
        ((x,), {}, "axpy was not given its argument y"),
        ((x, y, 1.0, 32, 5), {}, "too many positional arguments"),
        ((x, y), {"block": x}, "block is a tensor, so it needs an annotation"),
        ((x, y), {"blocks": "3"}, "axpy has no parameter blocks"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            axpy(*args, **kwargs)
    with pytest.raises(ProgramError, match=r"no parameter or T\.const named blocks"):
        axpy(x, y, blocks=3)
    with pytest.raises(ProgramError, match="Nothing gives the constant n a value"):
        reverse.compile()
    with pytest.raises(ValueError, match="takes no out_idx"):
        ts.jit(out_idx=-1)(axpy.__wrapped__)
    with pytest.raises(ArgumentError, match="jit has no option out_index"):
        ts.jit(out_index=-1)
    with pytest.raises(ArgumentError, match="returned None; it must return a function marked"):
        ts.jit(lambda: None)()


def test_lazy_arguments_may_be_lists_and_keep_their_types():
    @ts.jit(out_idx=0)
    def constant(values):
        @T.prim_func
        def fill(out: T.Tensor(len(values))):
            with T.Kernel(1):
                for i in T.Parallel(len(values)):
                    out[i] = values[0]

        return fill

    values = [0.0, 1.0]
    assert constant(values) is constant([0.0, 1.0]) is not constant([-0.0, 1.0])
    values[0] = 3.0
    assert constant(values)().tolist() == [3.0, 3.0]


def centred(width):
    rows = T.dynamic("rows")

    @T.prim_func
    def centre(x: T.Tensor((rows, width)), out: T.Tensor((rows, width))):
        sums = T.alloc_global(rows, T.float32)
        flat = T.Tensor(rows * width, T.float32, data=out.data)
        with T.Kernel(rows) as row:
            tile, total = T.alloc_fragment(width, T.float32), T.alloc_fragment(1, T.float32)
            T.copy(x[row, :], tile)
            T.reduce_sum(tile, total, dim=0)
            T.copy(total, sums[row : row + 1])
        with T.Kernel(rows, threads=32) as row:
            for j in T.Parallel(width):
                flat[row * width + j] = x[row, j] - sums[rows - 1 - row]

    return centre


def test_launches_share_a_workspace_and_a_view(device):
    kernel = ts.compile(centred(128), out_idx=-1)
    for rows in (5, 0, 1):
        x = torch.randint(9, (rows, 128), device=device).float()
        assert torch.equal(kernel(x), x - x.sum(1, keepdim=True).flip(0))
    names = re.findall(r"(\w+)<<<", kernel.get_host_source())
    assert names == ["centre_kernel", "centre_kernel_1"]
    assert [each.name for each in ts.explain(kernel, x).kernels] == names
    assert all(f"{name}(" in kernel.get_kernel_source() for name in names)
    with pytest.raises(ArgumentError, match="has 2 launches"):
        kernel.get_cubin()


def test_a_view_has_any_dtype_and_must_fit():
    def bits(count):
        @T.prim_func
        def raw(x: T.Tensor(4), out: T.Tensor(count, T.uint8)):
            view = T.Tensor(count, T.uint8, data=x.data)
            with T.Kernel(1):
                for i in T.Parallel(count):
                    out[i] = view[i]

        return ts.compile(raw, out_idx=1)

    x = torch.randn(5)[1:]
    assert torch.equal(bits(16)(x), x.view(torch.uint8))
    with pytest.raises(ArgumentError, match="view of x, which has 16 bytes, and that needs 17"):
        bits(17)(x)


def test_what_launches_cannot_share_is_refused():
    def both_names(x: T.Tensor((2, 4))):
        flat = T.Tensor(8, data=x.data)
        with T.Kernel(1):
            flat[1] = x[0, 0]

    def on_chip(x: T.Tensor(4)):
        tile = T.alloc_shared(4, T.float32)
        with T.Kernel(1):
            T.copy(x, tile)
        with T.Kernel(1):
            T.copy(tile, x)

    def number(x: T.Tensor(4)):
        with T.Kernel(1):
            pass
        return 3

    for function, message in [
        (both_names, "writes flat and also uses x, which shares its memory"),
        (on_chip, "uses tile, which is on the chip and belongs to another"),
        (number, "returns 3; it can return only tensors"),
    ]:
        with pytest.raises(ProgramError, match=message):
            T.prim_func(function)


def test_each_branch_may_declare_its_own_tensor():
    @T.macro
    def mark(x, *index):
        with T.Kernel(1):
            x[index] = 1

    @ts.jit
    def corner(x, flat):
        if flat:
            n = T.const("n")
            x: T.Tensor(n)
            mark(x, max(n - 1, 0))
        else:
            m, n = T.const("m, n")
            x: T.Tensor((m, n))
            mark(x, m - 1, n - 1)

    for x in (torch.zeros(6), torch.zeros(2, 3)):
        corner(x, x.dim() == 1)
        assert x.flatten().tolist() == [0, 0, 0, 0, 0, 1]


def test_a_later_launch_is_checked_before_the_first_runs():
    @ts.jit
    def steps(x, blocks: T.int32):
        x: T.Tensor(4)
        with T.Kernel(1):
            T.fill(x, 1)
        with T.Kernel(blocks, blocks):
            T.fill(x, 2)

    x = torch.zeros(4)
    with pytest.raises(ArgumentError, match="a grid of 10000000000 blocks"):
        steps(x, 100_000)
    assert not x.any()
