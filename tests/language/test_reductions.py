"""Reductions of tiles, and sums of whole tiles into memory."""

import pytest
import torch
from language.harness import assert_equal, integers, refused, run

import torch_tilescale as ts
import torch_tilescale.language as T

REDUCTIONS = {"sum": (T.reduce_sum, torch.sum), "max": (T.reduce_max, torch.amax)}


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("sum", (64, 64), "float32"),
        ("max", (5, 7), "float32"),
        ("sum", (33, 100), "int32"),
        ("max", (2, 512), "float16"),
    ],
)
def test_rows_of_any_shape(device, name, shape, dtype):
    ours, torchs = REDUCTIONS[name]
    kept = shape[0]

    @T.prim_func
    def reduce(X: T.Tensor(shape, dtype), Y: T.Tensor(kept, dtype)):
        with T.Kernel(1):
            x, y = T.alloc_fragment(shape, dtype), T.alloc_fragment(kept, dtype)
            T.copy(X, x)
            ours(x, y)
            T.copy(y, Y)

    x = integers(*shape, dtype=getattr(torch, dtype)) - 5  # Padding with 0 would win a max.
    y = x.new_zeros(kept)
    run(reduce, device, x, y)
    assert_equal(y, torchs(x, 1))


@pytest.mark.parametrize(
    ("name", "shape", "dim", "source", "result", "dtype"),
    [
        ("min", (100, 37), 0, "fragment", "fragment", "float32"),
        ("abssum", (3, 50, 16), 1, "shared", "shared", "float64"),
        ("absmax", (1, 5000), 1, "fragment", "shared", "int32"),
        ("sum", (64, 64), 0, "shared", "fragment", "bfloat16"),
        ("min", (2, 3, 200), -1, "shared", "fragment", "int64"),
    ],
)
def test_any_dimension_of_a_fragment_or_a_shared_tile(
    device, name, shape, dim, source, result, dtype
):
    x = integers(*shape, dtype=getattr(torch, dtype)) + (5 if name == "min" else -1)
    combine = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[name[-3:]]
    kept = tuple(combine(x, dim).shape)

    @T.prim_func
    def reduce(X: T.Tensor(shape, dtype), Y: T.Tensor(kept, dtype)):
        with T.Kernel(1):
            x = getattr(T, f"alloc_{source}")(shape, dtype)
            y = getattr(T, f"alloc_{result}")(kept, dtype)
            T.copy(X, x)
            T.copy(Y, y)
            getattr(T, f"reduce_{name}")(x, y, dim=dim, clear=False)
            T.copy(y, Y)

    y = integers(*kept, dtype=x.dtype) + 3
    lines = torch.cat([x.abs() if "abs" in name else x, y.unsqueeze(dim)], dim)
    run(reduce, device, x, y)
    assert_equal(y, combine(lines, dim))


def test_a_shared_tile_larger_than_the_registers(device):
    @T.prim_func
    def reduce(X: T.Tensor((64, 256)), Y: T.Tensor(256)):
        with T.Kernel(1, threads=32):
            x, y = T.alloc_shared((64, 256), T.float32), T.alloc_shared(256, T.float32)
            T.copy(X, x)
            x[0, T.get_thread_binding()] = 0
            T.reduce_sum(x, y, dim=0)
            T.copy(y, Y)

    x, y = integers(64, 256), torch.zeros(256)
    kernel = run(reduce, device, x, y)
    x[0, :32] = 0
    assert_equal(y, x.sum(0))
    assert not kernel._current.build().spill_bytes


@pytest.mark.parametrize("propagate", [False, True])
def test_nan_loses_unless_it_propagates(device, propagate):
    @T.prim_func
    def reduce(X: T.Tensor((3, 700), T.float16), Y: T.Tensor((2, 3), T.float16)):
        with T.Kernel(1):
            T.reduce_max(X, Y[0, :], nan_propagate=propagate)
            T.reduce_min(X, Y[1, :], nan_propagate=propagate)

    x, y = torch.full((3, 700), -torch.inf).half(), torch.zeros(2, 3).half()
    x[1, 333] = x[2] = torch.nan
    run(reduce, device, x, y)
    assert_equal(y, [[-torch.inf, torch.nan if propagate else -torch.inf, torch.nan]] * 2)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_an_accumulator_joins_what_is_there(device, name):
    ours, torchs = REDUCTIONS[name]

    @T.prim_func
    def reduce(A: T.Tensor((128, 64), T.float16), Y: T.Tensor(128)):
        with T.Kernel(1, threads=256):
            a, acc = T.alloc_shared((128, 64), T.float16), T.alloc_fragment((128, 128), T.float32)
            y = T.alloc_fragment(128, T.float32)
            T.copy(A, a)
            T.copy(Y, y)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            ours(acc, y, dim=1, clear=False)
            T.copy(y, Y)

    a, y = integers(128, 64, dtype=torch.float16), integers(128) * 200
    expected = torchs(torch.stack([y, torchs(a.float() @ a.float().T, 1)]), 0)
    run(reduce, device, a, y)
    assert_equal(y, expected)


@pytest.mark.parametrize(("rows", "columns"), [(64, 64), (50, 40), (50, 37)])
def test_blocks_add_a_tile_to_one_place(device, rows, columns):
    @T.prim_func
    def add(A: T.Tensor((3, 64, 64), T.float16), Y: T.Tensor((rows, columns))):
        with T.Kernel(3) as block:
            a, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            T.copy(A[block, 0, 0], a)
            T.gemm(a, a, acc, clear_accum=True)
            T.atomic_add(Y[0, 0], acc)

    a, y = integers(3, 64, 64, dtype=torch.float16), integers(rows, columns)
    expected = y + (a.float() @ a.float()).sum(0)[:rows, :columns]
    run(add, device, a, y)
    assert_equal(y, expected)


def test_a_wrong_shape_is_refused():
    @T.prim_func
    def reduce(X: T.Tensor((8, 16))):
        with T.Kernel(1):
            x, y = T.alloc_fragment((8, 16), T.float32), T.alloc_fragment(16, T.float32)
            T.copy(X, x)
            T.reduce_sum(x, y)  # here

    with refused(r"needs another tile of shape \(8, 1\)"):
        ts.compile(reduce)
