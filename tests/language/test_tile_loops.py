"""Parallel loops, scans, atomics and pipelined loops."""

import pytest
import torch
from language.harness import assert_equal, integers, run

import torch_tilescale.language as T


@pytest.mark.parametrize("m, n", [(64, 64), (5, 7), (33, 100), (1, 300), (200, 3)])
def test_broadcasts_and_transposes(device, m, n):
    @T.prim_func
    def mix(
        X: T.Tensor((m, n)), R: T.Tensor(m), C: T.Tensor(n), Y: T.Tensor((n, m)), Z: T.Tensor(m)
    ):
        with T.Kernel(1):
            x, turned = T.alloc_fragment((m, n), T.float32), T.alloc_fragment((n, m), T.float32)
            row, column = T.alloc_fragment(m, T.float32), T.alloc_fragment((1, n), T.float32)
            one = T.alloc_fragment(1, T.float32)
            T.copy(X, x)
            T.copy(R, row)
            T.copy(C, column)
            T.copy(X[0, 0], one)
            for i in T.Parallel(m):
                row[i] = row[i] * 2 + i
                T.atomic_add(Z[i], row[i])
            for i, j in T.Parallel(m, n):
                value = x[i, j] * row[i] + column[0, j]
                if j > i:
                    turned[j, i] = value
                else:
                    turned[j, i] = one[0]
            T.copy(turned, Y)

    x, r, c, y, z = integers(m, n), integers(m), integers(n), torch.zeros(n, m), torch.zeros(m)
    run(mix, device, x, r, c, y, z)
    row = r * 2 + torch.arange(m)
    assert_equal(z, row)
    assert_equal(y.T, (x * row[:, None] + c).where(torch.ones(m, n).triu(1).bool(), x[0, 0]))


@pytest.mark.parametrize("n, threads", [(16, 128), (48, 64), (1000, 96)])
def test_each_iteration_counts_once(device, n, threads):
    @T.prim_func
    def totals(X: T.Tensor(n, T.int32), Y: T.Tensor(3, T.int32), Bins: T.Tensor(5)):
        with T.Kernel(2, threads=threads):
            mine, bins = T.alloc_var(T.int32, 0), T.alloc_shared(5, T.float32)
            T.clear(bins)
            for i in T.Parallel(n):
                mine += X[i]
                T.atomic_add(bins[X[i] % 5], 1)
                T.atomic_add(Y[X[i]], 1)
            for i in T.Parallel(5):
                T.atomic_add(Bins[i], bins[i])
            T.atomic_add(Y[0], mine * 10000 + 1000)

    x, y, bins = integers(n).int(), torch.zeros(3).int(), torch.zeros(5)
    run(totals, device, x, y, bins)
    counts = [int((x == value).sum()) for value in range(3)]
    counts[0] += int(x.sum()) * 10000 + 1000 * threads
    assert_equal(y // 2, counts)
    assert_equal(bins / 2, (x % 5).bincount(minlength=5))


@pytest.mark.parametrize("m, n, dtype", [(8, 64, T.float32), (5, 7, T.int8), (200, 3, T.bfloat16)])
def test_scans(device, m, n, dtype):
    @T.prim_func
    def scans(
        X: T.Tensor((1, m, n), dtype), Y: T.Tensor((6, m, n), dtype), Z: T.Tensor(n, T.int32)
    ):
        with T.Kernel(1):
            tile, part = T.alloc_shared((m, n), dtype), T.alloc_fragment((m, n), dtype)
            T.cumsum(X[0, 0, 0], part, dim=0)
            T.copy(part, Y[0, 0, 0])
            T.cumsum(X[0, :, :], Y[1, :, :], dim=1, reverse=True)
            T.copy(X, tile)
            T.cummax(tile, dim=-1)
            T.copy(tile, Y[2, 0, 0])
            T.copy(X, part)
            T.cummax(part, reverse=True)
            T.copy(part, Y[3, 0, 0])
            T.cumsum(X, Y[4, 0, 0], dim=0)
            T.cumsum(X, Y[5, 0, 0], dim=1)
            T.cumsum(X[0, 2, :], Z)

    x = integers(m, n, dtype=getattr(torch, dtype))
    y, z = x.new_zeros(6, m, n), torch.zeros(n).int()
    run(scans, device, x[None], y, z)
    x = x.float()
    sums, most = x.flip(1).cumsum(1).flip(1), x.flip(0).cummax(0).values.flip(0)
    assert_equal(y, torch.stack([x.cumsum(0), sums, x.cummax(1).values, most, x, x.cumsum(0)]))
    assert_equal(z, x[2].cumsum(0))


@pytest.mark.parametrize("stages", [0, 1, 3])
def test_a_pipeline_shorter_than_its_stages(device, stages):
    @T.prim_func
    def matvec(W: T.Tensor((64, 4096), T.bfloat16), X: T.Tensor(64, T.bfloat16), Y: T.Tensor(4096)):
        with T.Kernel(16, threads=256) as b:
            w, x = T.alloc_shared((64, 256), T.bfloat16), T.alloc_shared(64, T.bfloat16)
            total = T.alloc_fragment(256, T.float32)
            T.clear(total)
            for k in T.Pipelined(1, num_stages=stages):
                T.copy(W[k * 64, b * 256], w)
                T.copy(X[k * 64], x)
                for j in T.Parallel(256):
                    for i in T.serial(64):
                        total[j] += w[i, j] * x[i]
            T.copy(total, Y[b * 256])

    w, x, y = integers(64, 4096), integers(64), torch.zeros(4096)
    run(matvec, device, w.bfloat16(), x.bfloat16(), y)
    assert_equal(y, x @ w)


def test_a_pipeline_that_reads_before_it_overwrites(device):
    @T.prim_func
    def late(X: T.Tensor((8, 128)), Y: T.Tensor((8, 128))):
        with T.Kernel(1):
            tile = T.alloc_shared(128, T.float32)
            T.fill(tile, 7)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(tile, Y[k, 0])
                T.copy(X[k, 0], tile)

    x, y = torch.randn(8, 128), torch.zeros(8, 128)
    run(late, device, x, y)
    assert_equal(y, torch.cat([torch.full((1, 128), 7), x[:7]]))


def test_a_pipeline_that_follows_a_table(device):
    @T.prim_func
    def gather(X: T.Tensor((9, 128)), Rows: T.Tensor(6, T.int32), Y: T.Tensor((2, 128))):
        with T.Kernel(2) as b:
            tile, total = T.alloc_shared(128, T.float32), T.alloc_fragment(128, T.float32)
            T.clear(total)
            for k in T.Pipelined(2, Rows[b]):
                row = Rows[k]
                if row != 4:
                    T.copy(X[row, 0], tile)
                    for i in T.Parallel(128):
                        total[i] += tile[i]
            T.copy(total, Y[b, 0])

    x, y = integers(9, 128), torch.ones(2, 128)
    run(gather, device, x, torch.tensor([6, 0, 8, 4, -1, 3]).int(), y)
    assert_equal(y, torch.stack([x[8] + x[3], torch.zeros(128)]))
