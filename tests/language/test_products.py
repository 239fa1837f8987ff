import itertools

import pytest
import torch
from language.harness import assert_equal, integers, run

import torch_tilescale.language as T


def flipped(flip, *pair):
    return pair[::-1] if flip else pair


@pytest.mark.parametrize(
    "m, n, k, dtype",
    [
        (64, 16, 16, T.float16),
        (64, 32, 32, T.bfloat16),
        (128, 128, 128, T.float16),
        (64, 48, 80, T.float16),
    ],
)
def test_every_transpose_at_each_swizzle(device, m, n, k, dtype):
    flips = list(itertools.product([False, True], repeat=2))

    def products(a, b, acc, C):
        for number, (flip_a, flip_b) in enumerate(flips):
            T.gemm(a[flip_a], b[flip_b], acc, flip_a, flip_b, clear_accum=True)
            T.copy(acc, C[number, 0, 0])

    def loaded(tensor):
        tile = T.alloc_shared(tensor.shape, dtype)
        T.copy(tensor, tile)
        return tile

    @T.prim_func
    def transposes(
        A: T.Tensor((m, k), dtype),
        At: T.Tensor((k, m), dtype),
        B: T.Tensor((k, n), dtype),
        Bt: T.Tensor((n, k), dtype),
        C: T.Tensor((4, m, n)),
    ):
        with T.Kernel(1):
            acc = T.alloc_fragment((m, n), T.float32)
            products([loaded(A), loaded(At)], [loaded(B), loaded(Bt)], acc, C)

    a, b = (integers(*shape, dtype=getattr(torch, dtype)) for shape in [(m, k), (k, n)])
    c = torch.zeros(4, m, n)
    run(transposes, device, a, a.T.contiguous(), b, b.T.contiguous(), c)
    assert_equal(c, (a.float() @ b.float()).expand(4, m, n))


def test_operands_that_are_parts_of_tiles(device):
    @T.prim_func
    def parts(X: T.Tensor((2, 128, 128), T.float16), C: T.Tensor((2, 64, 40))):
        with T.Kernel(1):
            x, acc = T.alloc_shared((2, 128, 128), T.float16), T.alloc_fragment((64, 40), T.float32)
            T.copy(X, x)
            T.clear(acc)
            for k in range(3):
                a, b = x[0, 8:72, k * 32 + 16 : k * 32 + 48], x[1, 24:64, k * 32 : k * 32 + 32]
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[0, 0, 0])
            T.gemm(x[1, 8:40, 64:128], x[0, 40:72, 64:104], acc, transpose_A=True, clear_accum=True)
            T.copy(acc, C[1, 0, 0])

    x, c = integers(2, 128, 128), torch.zeros(2, 64, 40)
    run(parts, device, x.half(), c)
    assert_equal(c[0], x[0, 8:72, 16:112] @ x[1, 24:64, :96].T)
    assert_equal(c[1], x[1, 8:40, 64:].T @ x[0, 40:72, 64:104])


@pytest.mark.parametrize("flip_a, flip_b", [(False, False), (True, True)])
def test_operands_in_fragments(device, flip_a, flip_b):
    a_shape, b_shape = flipped(flip_a, 128, 32), flipped(flip_b, 32, 64)

    @T.prim_func
    def held(A: T.Tensor(a_shape, T.int8), B: T.Tensor(b_shape), C: T.Tensor((128, 64), T.float16)):
        with T.Kernel(1):
            a, b = T.alloc_fragment(a_shape, T.float16), T.alloc_fragment(b_shape, T.float16)
            acc = T.alloc_fragment((128, 64), T.float32)
            T.copy(A, a)
            T.copy(B, b)
            T.fill(acc, 1)
            T.gemm(a, b, acc, transpose_A=flip_a, transpose_B=flip_b)
            T.copy(acc, C)

    a, b, c = integers(*a_shape), integers(*b_shape), torch.zeros(128, 64).half()
    run(held, device, a.to(torch.int8), b, c)
    assert_equal(c, (a.T if flip_a else a) @ (b.T if flip_b else b) + 1)


@pytest.mark.parametrize(
    "policy, space, m, n, instruction",
    [
        (T.GemmWarpPolicy.FullRow, T.alloc_shared, 128, 128, "64x128"),
        (T.GemmWarpPolicy.FullCol, T.alloc_shared, 128, 128, "64x64"),
        (T.GemmWarpPolicy.FullCol, T.alloc_fragment, 64, 128, "64x64"),
        (T.GemmWarpPolicy.Square, T.alloc_shared, 128, 320, "64x64"),
    ],
)
def test_policies_and_clearing_at_run_time(device, policy, space, m, n, instruction):
    @T.prim_func
    def shared_out(
        A: T.Tensor((m, 96), T.float16),
        B: T.Tensor((96, n), T.float16),
        C: T.Tensor((m, n), T.float16),
        restart: T.int32,
    ):
        with T.Kernel(1):
            a, b = space((m, 32), T.float16), T.alloc_shared((32, n), T.float16)
            acc = T.alloc_fragment((m, n), T.float32)
            with T.ws_op("all"):
                T.fill(acc, 2)
                for k in T.serial(3):
                    T.copy(A[0, k * 32], a)
                    T.copy(B[k * 32, 0], b)
                    T.gemm(a, b, acc, policy=policy, clear_accum=k == restart)
                T.copy(acc, C)

    role = T.WSRole("both", warps_lo=0, warps_hi=8)
    schedule = T.WSSchedule(8, [role], [], [T.WSScope(T.WSScope.ROOT, {"both": ["all"]})])
    a, b, c = integers(m, 96), integers(96, n), torch.zeros(m, n).half()
    for restart, expected in [(1, a[:, 32:] @ b[32:]), (-1, a @ b + 2)]:
        kernel = run(shared_out, device, a.half(), b.half(), c, restart, schedule=schedule)
        assert_equal(c, expected)
    assert f"wgmma_{instruction}_" in kernel.get_kernel_source()


def test_a_result_feeds_the_next_product(device):
    @T.prim_func
    def chain(X: T.Tensor((128, 64), T.float16), Scale: T.Tensor(128), Y: T.Tensor((64, 128))):
        with T.Kernel(1):
            x, again = T.alloc_shared((128, 64), T.float16), T.alloc_shared((128, 64), T.float16)
            first, second = (T.alloc_fragment((128, 64), T.float32) for _ in (0, 1))
            rounded, scale = T.alloc_fragment((128, 64), T.float16), T.alloc_fragment(128, "float")
            T.copy(X, x)
            T.copy(Scale, scale)
            T.gemm(x, x[0:64, :], first, clear_accum=True)
            for i, j in T.Parallel(128, 64):
                rounded[i, j] = T.max(first[i, j], 0) * scale[i]
            T.copy(first, again)
            T.gemm(rounded, again[64:128, :], second, clear_accum=True)
            for j, i in T.Parallel(64, 128):
                Y[j, i] = second[i, j]

    x, scale, y = integers(128, 64).sign(), integers(128), torch.zeros(64, 128)
    run(chain, device, x.half(), scale, y)
    first = x @ x[:64]
    assert_equal(y, ((first.relu() * scale[:, None]) @ first[64:]).T)
