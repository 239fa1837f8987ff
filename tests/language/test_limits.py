import functools
import runpy

import pytest
import torch
from language.harness import assert_equal, compile_body, integers, refused, run

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.runtime.emulator import EmulatorError


def test_a_program_that_is_too_large_is_refused_as_it_is_traced():
    def unrolled(X):
        for i in T.unroll(1000):
            for j in T.vectorized(1000):  # here
                X[i, j] = 0

    def repeated(X):
        [X[0, 0].store(i) for i in range(10**9)]  # here

    def doubling(X):
        X[0, 0] = functools.reduce(lambda x, _: x * x + x, range(60), X[0, 1])  # here

    def deep(X):
        X[0, 0] = sum(X[0, i] for i in range(10**9))  # here

    def recursive(X):
        T.macro(recursive)(X)  # here

    for body, message in [
        (unrolled, "1,000,000 iterations; the most is 16,384"),
        (repeated, "over 2,000 statements"),
        (doubling, "the most is 10,000, 200 deep"),
        (deep, "201 deep; the most is"),
        (recursive, "Macros call each other over 64 deep"),
    ]:
        with refused(message):
            compile_body(body)


def test_the_deepest_expression_compiles():
    def deep(X):
        X[0, 0] = sum(X[1, i] for i in range(198))

    assert compile_body(deep).get_cubin()


def test_numbers_that_make_no_sense():
    def far_shift(X):
        X[0, 0] = T.get_thread_binding() << 40  # here

    def huge(X):
        X[0, 0] = 10**400  # here

    def endless_integer(X):
        X[0, 0] = T.infinity(T.int32)  # here

    def whole_tile(X):
        X[0, 0] = 2 * X[0, :]  # here

    for body, message in [
        (far_shift, "shifts 32 bits by 40"),
        (huge, "1,329 bits fits no type"),
        (endless_integer, "int32 has no infinity"),
        (whole_tile, "this is a whole tile"),
    ]:
        with refused(message):
            compile_body(body)


def test_a_long_chain_of_elifs(device, tmp_path):
    """Python itself nests only 20 loops."""

    def table(count):
        arms = "".join(f"\telif X[i] == {n}:\r\n\t\tY[i] = {n * n}\r\n" for n in range(count))
        path = tmp_path / f"table{count}.py"
        path.write_text(f"def table(X, Y, i):\r\n\tif X[i] < 0:\r\n\t\tpass\r\n{arms}", newline="")
        look_up = T.macro(runpy.run_path(str(path))["table"])

        @T.prim_func
        def kernel(X: T.Tensor(40, T.int32), Y: T.Tensor(40, T.int32)):
            with T.Kernel(1):
                for i in T.Parallel(40):
                    look_up(X, Y, i)

        return kernel

    x, y = torch.arange(40, dtype=torch.int32), torch.zeros(40, dtype=torch.int32)
    run(table(40), device, x, y)
    assert_equal(y, x * x)
    with pytest.raises(ts.ProgramError, match="nest over 64 deep"):
        table(70)


def test_a_kernel_may_do_nothing(device):
    @T.prim_func
    def kernel(X: T.Tensor(4)):
        with T.Kernel(1):
            pass

    x = torch.ones(4)
    run(kernel, device, x)
    assert_equal(x, [1] * 4)


@pytest.mark.parametrize("threads", [1, 48])
def test_threads_need_not_fill_a_warp(device, threads):
    @T.prim_func
    def kernel(X: T.Tensor(48), Counts: T.Tensor(50)):
        with T.Kernel(1, threads=threads):
            held, thread = T.alloc_fragment(48, T.float32), T.get_thread_binding()
            T.copy(X, held)
            T.reduce_sum(held, Counts[49])
            Counts[thread] += 1
            T.atomic_add(Counts[48], 1)

    counts = torch.zeros(50)
    run(kernel, device, torch.arange(1.0, 49), counts)
    assert counts.tolist() == [*[1] * threads, *[0] * (48 - threads), threads, 1176]


def test_parallel_loops_of_a_run_time_length(device):
    rows, columns = T.dynamic("rows, columns")

    @T.prim_func
    def kernel(X: T.Tensor((rows, columns)), Y: T.Tensor(16), count: T.int32):
        with T.Kernel(1):
            for i, j in T.Parallel(rows - 1, columns):
                if j == 1:
                    continue
                X[i, j] += i + j
            held = T.alloc_fragment(16, T.float32)
            T.clear(held)
            for i in T.Parallel(count):
                held[i] = 1
            T.copy(held, Y)

    x, y = integers(3, 1100), torch.zeros(16)
    expected = x + torch.arange(3)[:, None] + torch.arange(1100)
    expected[2], expected[:, 1] = x[2], x[:, 1]
    run(kernel, device, x, y, 5)
    assert_equal(x, expected)
    assert_equal(y, torch.arange(16) < 5)


def test_assert_checks_a_python_value_now_and_a_kernels_when_it_runs():
    def positive(X):
        assert X.shape == (8, 8)
        assert X[0, 0] > 0, "X starts low"

    def wrong_shape(X):
        assert X.shape == (4, 4), "X is large"

    kernel = compile_body(positive)
    kernel(torch.ones(8, 8))
    with pytest.raises(EmulatorError, match="X starts low"):
        kernel(torch.zeros(8, 8))
    with pytest.raises(AssertionError, match="X is large"):
        compile_body(wrong_shape)
