"""Fragments that no single layout serves, or that are indexed in unusual ways."""

import pytest
import torch
from language.harness import assert_equal, integers, run

import torch_tilescale.language as T

HALF = torch.float16


def converts(kernel):
    """Whether a fragment passes through shared memory that the program did not ask for."""
    return "_shared_0" in kernel.get_kernel_source()


def on_square(body, device, size=64, threads=128):
    """Runs `body(X, Y, tile)`, where the fragment `tile` holds X and Y starts as zeros."""

    @T.prim_func
    def square(X: T.Tensor((size, size)), Y: T.Tensor((size, size))):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((size, size), T.float32)
            T.copy(X, tile)
            body(X, Y, tile)

    x, y = torch.randperm(size * size).view(size, size).float(), torch.zeros(size, size)
    return x, y, run(square, device, x, y)


def on_product(body, device, rows=64, threads=128):
    """Runs `body(Y, acc, b)`, where `acc` is the product of A and the shared tile `b`."""

    @T.prim_func
    def product(
        A: T.Tensor((rows, 64), HALF), B: T.Tensor((64, 64), HALF), Y: T.Tensor((rows, 64))
    ):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((rows, 64), HALF), T.alloc_shared((64, 64), HALF)
            acc = T.alloc_fragment((rows, 64), T.float32)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, acc, clear_accum=True)
            body(Y, acc, b)

    a, b, y = integers(rows, 64, dtype=HALF), integers(64, 64, dtype=HALF), torch.zeros(rows, 64)
    return a.float() @ b.float(), b.float(), y, run(product, device, a, b, y)


@pytest.mark.parametrize("size", [64, 13])
def test_a_tile_meets_its_transpose_and_its_sums_both_ways(device, size):
    @T.macro
    def body(X, Y, tile):
        sums = T.alloc_fragment(size, T.float32)
        T.reduce_sum(tile, sums, dim=1)
        for i, j in T.Parallel(size, size):
            Y[i, j] = tile[i, j] - 2 * tile[j, i] + sums[i] - sums[j]

    x, y, _ = on_square(body, device, size)
    assert_equal(y, x - 2 * x.T + x.sum(1)[:, None] - x.sum(1))


def test_rows_picked_at_run_time_are_shared_once_before_the_loop(device):
    @T.macro
    def body(X, Y, tile):
        total, peak = T.alloc_fragment(64, T.float32), T.alloc_fragment(64, T.float32)
        T.reduce_max(tile, peak, dim=0)
        T.clear(total)
        for k in T.serial(5):
            for j in T.Parallel(64):
                total[j] += tile[T.int32(X[k, 0]) % 64, j] - peak[j]
        T.copy(total, Y[0, :])

    x, y, kernel = on_square(body, device)
    assert_equal(y[0], (x[x[:5, 0].long() % 64] - x.amax(0)).sum(0))
    source = kernel.get_kernel_source()
    assert source.index("// share_tile") < source.index("for (int k ")


def test_a_scatter_into_a_fragment_keeps_the_other_elements(device):
    @T.macro
    def body(X, Y, tile):
        for i in T.Parallel(64):
            tile[i, T.int32(X[i, 0]) % 64] = -1
        T.copy(tile, Y)

    x, y, _ = on_square(body, device)
    assert_equal(y, x.scatter(1, x[:, :1].long() % 64, -1))


def test_elements_are_used_outside_parallel_loops(device):
    @T.macro
    def body(X, Y, tile):
        for k in T.serial(1, 64):
            tile[k, 0] += tile[k - 1, 0]
        T.copy(tile, Y)

    x, y, _ = on_square(body, device)
    assert_equal(y, torch.cat([x[:, :1].cumsum(0), x[:, 1:]], 1))


def test_elements_of_a_product_are_used_outside_parallel_loops(device):
    @T.macro
    def body(Y, acc, b):
        lone = T.alloc_fragment(1, T.float32)
        lone[0] = 0
        for k in T.serial(64):
            lone[0] += acc[k, k]
        acc[3, 5] = lone[0]
        if acc[3, 5] == lone[0]:
            T.copy(acc, Y)

    expected, _, y, _ = on_product(body, device)
    expected[3, 5] = expected.trace()
    assert_equal(y, expected)


def test_regular_indices_stay_in_registers(device):
    @T.macro
    def body(Y, acc, b):
        pairs = T.alloc_fragment((64, 32), T.float32)
        T.copy(b[:, 32:], pairs)
        for i, j in T.Parallel(64, 64):
            acc[i, j] += pairs[i, j // 2]
        for i, j in T.Parallel(64, 32):
            Y[i, j] = acc[i, 2 * j] - acc[i, 2 * j + 1]
        for i, g, j in T.Parallel(16, 2, 16):
            Y[i, 32 + g * 16 + j] = acc[16 + i, g * 16 + j]

    expected, b, y, kernel = on_product(body, device)
    expected += b[:, 32:].repeat_interleave(2, 1)
    assert_equal(y[:, :32], expected[:, ::2] - expected[:, 1::2])
    assert_equal(y[:16, 32:], expected[16:32, :32])
    assert not converts(kernel)


def test_slices_of_a_product_are_filled_copied_and_reduced(device):
    @T.macro
    def body(Y, acc, b):
        sums = T.alloc_fragment(64, T.float32)
        T.fill(acc[2:5, 7:], 3)
        T.copy(b[0:4, 0:8], acc[20:24, 8:16])
        T.copy(acc[:30, :], Y[0, 0])
        T.reduce_sum(acc[:, 16:48], sums)
        T.copy(sums, Y[63, :])

    expected, b, y, kernel = on_product(body, device)
    expected[2:5, 7:], expected[20:24, 8:16] = 3, b[:4, :8]
    assert_equal(y[:30], expected[:30])
    assert_equal(y[30:63], torch.zeros(33, 64))
    assert_equal(y[63], expected[:, 16:48].sum(1))
    assert not converts(kernel)


def test_overlapping_slices_of_one_fragment(device):
    @T.macro
    def body(X, Y, tile):
        T.copy(tile[:63, :61], tile[1:, 3:])
        T.copy(tile, Y)

    x, y, _ = on_square(body, device)
    x[1:, 3:] = x[:63, :61].clone()
    assert_equal(y, x)


def test_slices_are_operands_and_results_of_products(device):
    @T.macro
    def body(Y, acc, b):
        rounded = T.alloc_fragment((64, 64), HALF)
        T.copy(acc, rounded)
        for k in T.serial(2):
            T.gemm(rounded[:, k * 32 : k * 32 + 32], b[:16, :32], acc[:, 16:32], transpose_B=True)
        T.copy(acc, Y)

    expected, b, y, _ = on_product(body, device)
    expected[:, 16:32] += (expected[:, :32] + expected[:, 32:]) @ b[:16, :32].T
    assert_equal(y, expected)


def test_a_product_divided_by_columns_feeds_another(device):
    @T.prim_func
    def twice(A: T.Tensor((64, 64), HALF), B: T.Tensor((64, 512), HALF), Y: T.Tensor((64, 512))):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 64), HALF), T.alloc_shared((64, 512), HALF)
            first, rounded = T.alloc_fragment((64, 64), T.float32), T.alloc_fragment((64, 64), HALF)
            second = T.alloc_fragment((64, 512), T.float32)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, a, first, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
            T.copy(first, rounded)
            T.gemm(rounded, b, second, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
            T.copy(second, Y)

    a, b, y = integers(64, 64, dtype=HALF), integers(64, 512, dtype=HALF), torch.zeros(64, 512)
    assert converts(run(twice, device, a, b, y))
    assert_equal(y, a.float() @ a.float().T @ b.float())


def test_a_product_goes_to_a_fragment_with_a_written_layout(device):
    @T.macro
    def body(Y, acc, b):
        by_rows = T.Fragment((64, 64), lambda i, j: (i * 2 + j // 32, j % 32))
        T.annotate_layout({acc: by_rows})
        T.copy(acc, Y)

    expected, _, y, _ = on_product(body, device)
    assert_equal(y, expected)


def test_a_repeated_iteration_updates_memory_once(device):
    @T.macro
    def body(X, Y, tile):
        sums = T.alloc_fragment(64, T.float32)
        T.reduce_sum(tile, sums, dim=1)
        for i in T.Parallel(64):
            Y[0, i] += sums[i]
            sums[i] = Y[0, i] + 1
        for i, j in T.Parallel(64, 64):
            if j == 5:
                sums[i] += tile[i, j]
        T.copy(sums, Y[1, :])

    x, y, _ = on_square(body, device)
    assert_equal(y[:2], torch.stack([x.sum(1), x.sum(1) + 1 + x[:, 5]]))


def test_a_loop_can_wait_on_a_changing_product(device):
    @T.prim_func
    def until(A: T.Tensor((64, 64), HALF), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), HALF), T.alloc_fragment((64, 64), T.float32)
            T.copy(A, a)
            T.clear(acc)
            while acc[0, 0] < 150:
                T.gemm(a, a, acc)
            T.copy(acc, C)

    c = torch.zeros(64, 64)
    run(until, device, torch.ones(64, 64, dtype=HALF), c)
    assert_equal(c, torch.full((64, 64), 3 * 64))


def test_an_iterations_own_variables_leave_the_threads_to_the_compiler(device):
    @T.prim_func
    def kernel(X: T.Tensor((128, 128))):
        with T.Kernel(1, threads=32):  # One warp has too few registers.
            x = T.alloc_fragment((128, 128), T.float32)
            T.copy(X, x)
            for i, j in T.Parallel(128, 128):
                if j > i:
                    continue
                x[i, j] = 0
            T.copy(x, X)

    x = integers(128, 128)
    expected = x.triu(1)
    run(kernel, device, x)
    assert_equal(x, expected)


def test_a_loop_follows_its_hints(device):
    @T.prim_func
    def owners(Fixed: T.Tensor((4, 32), T.int32), Wide: T.Tensor(512, T.int32)):
        with T.Kernel(1):
            by_columns = T.Fragment((4, 32), forward_thread_fn=lambda i, j: j * 4 + i)
            for i, j in T.Parallel(4, 32, loop_layout=by_columns):
                Fixed[i, j] = T.get_thread_binding()
            for i in T.Parallel(512, coalesced_width=4):
                Wide[i] = T.get_thread_binding()

    fixed, wide = torch.zeros(4, 32, dtype=torch.int32), torch.zeros(512, dtype=torch.int32)
    run(owners, device, fixed, wide)
    assert_equal(fixed, torch.arange(128).view(32, 4).T)
    assert_equal(wide, torch.arange(512) // 4)


def test_parallel_loops_nest(device):
    @T.macro
    def body(X, Y, tile):
        for i in T.Parallel(64):
            scale = X[i, 0]
            for j in T.Parallel(64):
                tile[i, j] *= scale
        for i in T.Parallel(64):
            for j in T.Parallel(63):
                Y[i, j] = tile[i, j]
            Y[i, 63] = i

    x, y, _ = on_square(body, device)
    assert_equal(y, torch.cat([(x * x[:, :1])[:, :63], torch.arange(64)[:, None]], 1))


def test_loads_that_a_table_guards_run_ahead(device):
    @T.prim_func
    def sparse(A: T.Tensor((64, 256), HALF), Used: T.Tensor((2, 4), T.bool), Y: T.Tensor((64, 64))):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), HALF), T.alloc_fragment((64, 64), T.float32)
            used = T.alloc_fragment(4, T.bool)
            T.copy(Used[1, :], used)
            T.clear(acc)
            for k in T.Pipelined(4):
                if used[k]:
                    T.copy(A[0, k * 64], a)
                    T.gemm(a, a, acc, transpose_B=True)
            T.copy(acc, Y)

    a, y = integers(64, 256, dtype=HALF), torch.zeros(64, 64)
    used = torch.tensor([[0, 1, 0, 0], [1, 0, 1, 1]]).bool()
    assert run(sparse, device, a, used, y).schedule.pipelines
    kept = a.float() * used[1].repeat_interleave(64)
    assert_equal(y, kept @ kept.T)


def test_a_policy_that_the_threads_cannot_follow_gives_way(device):
    @T.prim_func
    def wide(A: T.Tensor((64, 16), HALF), B: T.Tensor((16, 512), HALF), Y: T.Tensor((64, 512))):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 16), HALF), T.alloc_shared((16, 512), HALF)
            acc = T.alloc_fragment((64, 512), T.float32)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, acc, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, Y)

    a, b, y = integers(64, 16, dtype=HALF), integers(16, 512, dtype=HALF), torch.zeros(64, 512)
    run(wide, device, a, b, y)
    assert_equal(y, a.float() @ b.float())


def test_a_loop_with_a_width_moves_vectors(device):
    rows = T.dynamic("rows")
    Matrix = T.Tensor((rows, 100), HALF)

    @T.prim_func
    def blend(X: Matrix, Y: Matrix, Some: Matrix, Bias: T.Tensor(100, HALF)):
        with T.Kernel(T.ceildiv(rows, 8)) as m:
            for i, j in T.Parallel(8, 128, coalesced_width=4):
                Y[m * 8 + i, j] += X[m * 8 + i, j] - X[m * 8 + i - 1, j] + Bias[j]
                if X[m * 8 + i, j] > 0:
                    Some[m * 8 + i, j] = 9

    x, y, some, bias = (integers(*shape, dtype=HALF) for shape in [(11, 100)] * 3 + [(100,)])
    expected = y + x.diff(dim=0, prepend=0 * x[:1]) + bias, some.masked_fill(x > 0, 9)
    assert run(blend, device, x, y, some, bias).get_kernel_source().count("_vector<8>") >= 4
    assert_equal(torch.stack([y, some]), torch.stack(expected))


def test_a_fragment_of_one_element_may_differ_between_threads(device):
    @T.macro
    def body(X, Y, tile):
        own, thread = T.alloc_fragment(1, T.float32), T.get_thread_binding()
        T.clear(own)
        if thread < 40:
            own[0] += X[0, thread]
        Y[thread // 64, thread % 64] = own[0]

    x, y, _ = on_square(body, device)
    assert_equal(y.flatten()[:128], torch.cat([x[0, :40], torch.zeros(88)]))


def test_a_role_converts_its_own_fragment(device):
    @T.prim_func
    def roles(X: T.Tensor((2, 16, 16)), Y: T.Tensor((2, 16, 16))):
        with T.Kernel(1, threads=256):
            tile, sums = T.alloc_fragment((16, 16), T.float32), T.alloc_fragment(16, T.float32)
            with T.ws(0):
                T.copy(X[0, 0, 0], tile)
                T.reduce_sum(tile, sums)
                for k in T.serial(2):
                    for i, j in T.Parallel(16, 16):
                        Y[k, i, j] = tile[i, j] - tile[j, i] + sums[(i + k) % 16]
            with T.ws(1):
                T.clear(X[1, :, :])

    x, y = integers(2, 16, 16), torch.zeros(2, 16, 16)
    run(roles, device, x, y)
    assert_equal(y, torch.stack([x[0] - x[0].T + x[0].sum(1, True).roll(-k) for k in (0, 1)]))


@pytest.mark.parametrize("columns", [64, 63])
def test_an_indexed_fragment_can_still_be_added_or_stored_in_part(device, columns):
    Matrix = T.Tensor((16, columns))

    @T.prim_func
    def kernel(X: Matrix, Sum: Matrix, Top: Matrix):
        with T.Kernel(1):
            x = T.alloc_fragment((16, 64), T.float32)
            T.copy(X[0, 0], x)
            x[2, 3] = 9
            T.atomic_add(Sum[0, 0], x)
            T.copy(x, Top[0, 0], valid_rows=5)

    x, total, top = integers(16, columns), torch.ones(16, columns), torch.zeros(16, columns)
    run(kernel, device, x, total, top)
    x[2, 3] = 9
    assert_equal(total, x + 1)
    assert_equal(top, torch.cat([x[:5], torch.zeros(11, columns)]))
