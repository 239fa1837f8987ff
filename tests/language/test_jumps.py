import pytest
import torch
from language.harness import assert_equal, integers, refused, run
from language.test_control_flow import agrees_with_python, ints

import torch_tilescale as ts
import torch_tilescale.language as T


def test_jumps_mean_what_they_do_in_python(device):
    def body(X, Y, variable):
        for i in range(8):
            if X[i] < 0:
                continue
            elif X[i] == 7:
                Y[0] = i
                break
            for j in range(X[i]):
                if j == 2:
                    break
                if True:
                    continue
                Y[1] = 1 // 0
            Y[8 + i] = X[i]
        total = variable(0)
        for i in range(3, 2**31 - 1, 2):
            if i % 3 == 0:
                continue
            total += i
            if total > 100:
                break
        count = variable(0)
        while X[count] != 99:
            count += 1
            if count % 2:
                continue
            if count == 6:
                break
            total += 1000
        Y[3], Y[4] = total, count

    agrees_with_python(body, device, ints(3, -1, 5, 0, 7, 4))


def test_loops_that_fall_or_have_a_run_time_step(device):
    def body(X, Y, variable):
        for n in range(4):
            step, digits = variable(X[n]), variable(0)
            for i in range(5, X[4 + n], step):
                digits = digits * 10 + i
                step = 1
            Y[n] = digits
        digits = variable(0)
        for i in range(7, 0, -3):
            digits = digits * 10 + i
        Y[4] = digits

    agrees_with_python(body, device, ints(2, -2, -1, 3, 10, 0, 9, 5))


def test_each_parallel_iteration_jumps_alone(device):
    @T.prim_func
    def first_positive(X: T.Tensor((100, 6), T.int32), Y: T.Tensor(100, T.int32)):
        with T.Kernel(1):
            for i in T.Parallel(100):
                if i % 10 == 0:
                    continue
                for j in T.unroll(6):
                    if X[i, j] > 0:
                        Y[i] = j
                        break

    x, y = integers(100, 6, dtype=torch.int32), torch.full((100,), -1, dtype=torch.int32)
    run(first_positive, device, x, y)
    found = (x > 0).any(1) & (torch.arange(100) % 10 != 0)
    assert_equal(y, torch.where(found, (x > 0).int().argmax(1), -1))


@pytest.mark.parametrize("on_result", [False, True])
def test_jumps_in_a_pipelined_product(device, on_result):
    @T.prim_func
    def product(
        A: T.Tensor((64, 512), T.float16),
        B: T.Tensor((512, 64), T.float16),
        Steps: T.Tensor(8, T.int32),
        C: T.Tensor((64, 64)),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            acc, rows = T.alloc_fragment((64, 64), T.float32), T.alloc_fragment(64, T.float32)
            most = T.alloc_fragment(1, T.float32)
            T.clear(acc)
            for k in T.Pipelined(8, num_stages=3):
                if Steps[k] == 0:
                    continue
                T.copy(A[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, acc)
                if on_result:
                    T.reduce_max(acc, rows)
                    T.reduce_max(rows, most)
                if most[0] >= 192 if on_result else Steps[k] == 2:
                    break
            T.copy(acc, C)

    a, b, c = torch.ones(64, 512).half(), torch.ones(512, 64).half(), torch.zeros(64, 64)
    steps = torch.tensor([1, 0, 1, 0, 2, 1, 1, 1], dtype=torch.int32)
    kernel = run(product, device, a, b, steps, c)
    assert_equal(c, torch.full((64, 64), 192.0))
    assert ("Role producer" in kernel.get_kernel_source()) != on_result


def test_jumps_that_are_refused():
    def in_parallel(X: T.Tensor(8)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                if X[i] > 0:
                    break  # here

    def for_ever(X: T.Tensor(8)):
        with T.Kernel(1):
            while True:  # here
                break

    def some_threads(X: T.Tensor((4, 128))):
        with T.Kernel(1):
            for i in range(4):
                if X[i, T.get_thread_binding()] > 0:
                    break
                T.fill(X[i, :], 1)  # here

    for function, message in [
        (in_parallel, "`break` has no meaning"),
        (for_ever, "Nothing in this `while` loop changes its condition"),
        (some_threads, "only some reach this one"),
    ]:
        with refused(message):
            ts.compile(T.prim_func(function))


def _strips(rows, columns, width):
    starts = range(0, columns, width)
    return [(m, n) for s in starts for m in range(rows) for n in range(s, min(s + width, columns))]


@pytest.mark.parametrize("style", ["for", "while", "while by rows"])
def test_persistent_loops_visit_each_tile_once_in_strips(device, style):
    rows, columns = T.dynamic("rows, columns")

    @T.prim_func
    def number(Order: T.Tensor((rows, columns), T.int32)):
        with T.Kernel(4) as block:
            if style == "for":
                wave = T.alloc_var(T.int32, 0)
                for m, n in T.Persistent([rows, columns], 4, block, group_size=3):
                    Order[m, n] = wave * 4 + T.get_block_binding()
                    wave += 1
            else:
                tiles = T.PersistentTileScheduler(
                    rows, columns, swizzle_size=3, column_major=style == "while"
                )
                tiles.init(block)
                while tiles.valid():
                    Order[tiles.m_idx, tiles.n_idx] = tiles.current_iter * 4 + block
                    tiles.next_tile()

    for shape in (5, 7), (1, 2):
        order = torch.full(shape, -1, dtype=torch.int32)
        run(number, device, order)
        order = order.T if style == "while by rows" else order
        assert [order[at] for at in _strips(*order.shape, 3)] == [*range(order.numel())]


def test_a_loop_that_breaks_may_change_what_its_limit_read(device):
    @T.prim_func
    def kernel(X: T.Tensor(8, T.int32)):
        with T.Kernel(1):
            for k in T.serial(X[0]):
                if k == 6:
                    break
                T.fill(X[k : k + 1], k)

    x = torch.full((8,), 4, dtype=torch.int32)
    run(kernel, device, x)
    assert_equal(x, [0, 1, 2, 3, 4, 4, 4, 4])
