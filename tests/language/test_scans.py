"""Scans, whose lines may lie across registers, lanes and warps in any order."""

import pytest
import torch
from language.harness import assert_equal, integers, run

import torch_tilescale as ts
import torch_tilescale.language as T


def expected(name, x, dim, reverse):
    x = x.flip(dim) if reverse else x
    y = x.cumsum(dim) if name == "cumsum" else x.cummax(dim).values
    return y.flip(dim) if reverse else y


def scanning(name, shape, dim, reverse, allocate, layout=None, dtype="float32"):
    @T.prim_func
    def scan(X: T.Tensor((3, *shape), dtype), Y: T.Tensor((3, *shape), dtype)):
        with T.Kernel(1):
            x = allocate(shape, dtype)
            T.annotate_layout({x: layout} if layout else {})
            for step in T.serial(3):
                origin = (step,) + (0,) * len(shape)
                T.copy(X[origin], x)
                getattr(T, name)(x, dim=dim, reverse=reverse)
                T.copy(x, Y[origin])

    return scan


@pytest.mark.parametrize(
    ("name", "shape", "dim", "reverse", "allocate", "dtype"),
    [
        ("cumsum", (4096,), 0, False, T.alloc_fragment, "float32"),
        ("cumsum", (3, 1001), 1, True, T.alloc_shared, "int64"),
        ("cummax", (70, 24), 0, True, T.alloc_fragment, "bfloat16"),
        ("cummax", (4, 33, 8), 1, False, T.alloc_shared, "int32"),
    ],
)
def test_any_dimension(device, name, shape, dim, reverse, allocate, dtype):
    x = torch.randint(-200, 0, (3, *shape)).to(getattr(torch, dtype))
    y = torch.zeros_like(x)
    run(scanning(name, shape, dim, reverse, allocate, dtype=dtype), device, x, y)
    assert_equal(y, expected(name, x, dim + 1, reverse))


@pytest.mark.parametrize(
    ("thread", "reverse"),
    [
        (lambda i, j: 64 + j % 64, False),
        (lambda i, j: 5 + j // 4 * 2 + i, True),
        (lambda i, j: j % 4 * 32 + j // 8 % 16 * 2 + i, False),
    ],
    ids=["the last two warps", "off a warp's edge", "warps inside lanes"],
)
def test_written_layouts(device, thread, reverse):
    layout = T.Fragment((2, 190), forward_thread_fn=thread)
    x, y = integers(3, 2, 190), torch.zeros(3, 2, 190)
    run(scanning("cumsum", (2, 190), 1, reverse, T.alloc_fragment, layout), device, x, y)
    assert_equal(y, expected("cumsum", x, 2, reverse))


def test_from_one_written_layout_into_another(device):
    @T.prim_func
    def scan(X: T.Tensor(256), Y: T.Tensor(256)):
        with T.Kernel(1):
            x, y = T.alloc_fragment(256, T.float32), T.alloc_fragment(256, T.float32)
            T.annotate_layout({x: T.Fragment(256, forward_thread_fn=lambda j: j % 128)})
            T.annotate_layout({y: T.Fragment(256, forward_thread_fn=lambda j: 64 + j // 4)})
            T.copy(X, x)
            T.cumsum(x, y)
            T.copy(y, Y)

    x, y = integers(256), torch.zeros(256)
    run(scan, device, x, y)
    assert_equal(y, x.cumsum(0))


def test_both_ways_through_an_accumulator(device):
    @T.prim_func
    def scan(A: T.Tensor((128, 64), T.float16), Y: T.Tensor((128, 128))):
        with T.Kernel(1):
            a, acc = T.alloc_shared((128, 64), T.float16), T.alloc_fragment((128, 128), T.float32)
            T.copy(A, a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            T.cumsum(acc, dim=0)
            T.cummax(acc, dim=1, reverse=True)
            T.copy(acc, Y)

    a, y = integers(128, 64, dtype=torch.float16), torch.zeros(128, 128)
    run(scan, device, a, y)
    assert_equal(y, expected("cummax", (a.float() @ a.float().T).cumsum(0), 1, reverse=True))


def test_a_nan_loses_in_cummax(device):
    x = torch.full((3, 300), torch.nan)
    x[:, 200] = -torch.inf
    y = torch.zeros_like(x)
    run(scanning("cummax", (300,), 0, False, T.alloc_fragment), device, x, y)
    assert y[:, :200].isnan().all()
    assert y[:, 200:].isneginf().all()


def test_a_long_line_stays_in_registers_and_takes_one_barrier():
    @T.prim_func
    def scan(X: T.Tensor(8192), Y: T.Tensor(8192)):
        with T.Kernel(1, threads=256):
            T.cumsum(X, Y)

    kernel = ts.compile(scan)
    assert kernel.get_kernel_source().count("NamedBarrier") == 1
    assert kernel._current.spec.shared_bytes <= 1024
    assert "0 bytes stack frame" in kernel._current.build().log
