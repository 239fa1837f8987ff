import pytest
import torch
from language.harness import assert_equal, compile_body, integers, refused, run

import torch_tilescale.language as T

Left, Right = T.Tensor((128, 320), T.float16), T.Tensor((320, 64), T.float16)
Result = T.Tensor((128, 64))


def check_product(program, device, **options):
    a, b, c = integers(128, 320).half(), integers(320, 64).half(), torch.zeros(128, 64)
    kernel = run(program, device, a, b, c, **options)
    assert_equal(c, a.float() @ b.float())
    assert kernel.get_cubin()
    return kernel


@pytest.mark.parametrize("one_thread_loads", [False, True])
def test_roles_with_loops_of_their_own(device, one_thread_loads):
    """The consumers come first, so running the branches in order would wait for ever."""

    @T.prim_func
    def product(A: Left, B: Right, C: Result):
        with T.Kernel(1, threads=384):
            a, b = T.alloc_shared((2, 128, 64), T.half), T.alloc_shared((2, 64, 64), T.half)
            acc, thread = T.alloc_fragment((128, 64), T.float32), T.get_thread_binding()
            full = T.alloc_barrier([1 if one_thread_loads else 128] * 2)
            empty = T.alloc_barrier([256] * 2)
            T.clear(acc)
            if thread < 256:
                T.set_max_nreg(232, 1)
                for k in range(5):
                    T.barrier_wait(full[k % 2], k // 2 % 2)
                    T.wgmma_gemm(a[k % 2, :, :], b[k % 2, :, :], acc)
                    T.wait_wgmma(0)
                    T.barrier_arrive(empty[k % 2])
            else:
                T.set_max_nreg(40, 0)
                if not one_thread_loads or thread == 260:
                    for k in range(5):
                        T.barrier_wait(empty[k % 2], k // 2 % 2 ^ 1)
                        T.tma_copy(A[0, k * 64], a[k % 2, :, :], barrier=full[k % 2])
                        T.tma_copy(B[k * 64, 0], b[k % 2, :, :], barrier=full[k % 2])
                        T.barrier_arrive(full[k % 2])
            T.copy(acc, C)

    kernel = check_product(product, device, pass_configs={"tl.disable_warp_specialized": True})
    roles = [(r.warps_lo, r.warps_hi, r.max_nreg) for r in kernel.schedule.roles]
    assert roles == [(0, 8, 232), (8, 12, 40)] and "tma_load" in kernel.get_kernel_source()


@pytest.mark.parametrize("signals", [False, True])
def test_roles_inside_a_common_loop(device, signals):
    """With no barriers of its own, the block meets between the branches."""

    @T.prim_func
    def product(A: Left, B: Right, C: Result):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 64), T.float16), T.alloc_shared((64, 64), T.float16)
            acc, out = T.alloc_fragment((128, 64), T.float32), T.alloc_shared((128, 64), T.float32)
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            for k in T.Pipelined(5, num_stages=2):
                with T.ws(0):
                    if signals:
                        T.barrier_wait(empty, k % 2 ^ 1)
                    T.async_copy(A[0, k * 64], a)
                    T.ptx_wait_group(0)
                    for i, j in T.Parallel(64, 64):
                        b[i, j] = B[k * 64 + i, j]
                    T.fence_proxy_async()
                    if signals:
                        T.barrier_arrive(full)
                with T.ws(1):
                    if signals:
                        T.barrier_wait(full, k % 2)
                    T.gemm(a, b, acc, clear_accum=k == 0)
                    if signals:
                        T.barrier_arrive(empty)
            with T.ws(1):
                T.copy(acc, out)
            T.sync_threads()
            for j in range(32):
                thread = T.get_thread_binding()
                C[127 - thread // 2, thread % 2 * 32 + j] = out[
                    127 - thread // 2, thread % 2 * 32 + j
                ]

    check_product(product, device)


def test_asynchronous_copies_in_one_role(device):
    @T.prim_func
    def kernel(X: T.Tensor((16, 64)), Y: T.Tensor((16, 64))):
        with T.Kernel(1):
            tile, loaded = T.alloc_shared((2, 8, 64), T.float32), T.alloc_barrier(128)
            T.tma_copy(X[0, 0], tile[0, :, :], barrier=loaded)
            for half in T.unroll(2):  # TMA fills no part of a matrix, so the threads copy these.
                T.tma_copy(X[8, half * 32], tile[1, :, half * 32 : half * 32 + 32], barrier=loaded)
            T.barrier_arrive(loaded)
            T.barrier_wait(loaded, 0)
            T.tma_copy(T.reshape(tile, (16, 64)), Y)
            T.tma_store_wait()

    x, y = integers(16, 64), torch.zeros(16, 64)
    assert run(kernel, device, x, y).get_kernel_source().count("tma_load") == 1
    assert_equal(y, x)


def test_single_warps_take_their_own_rows(device):
    @T.prim_func
    def sums(X: T.Tensor((3, 40)), Y: T.Tensor(3)):
        with T.Kernel(1, threads=96):
            warp = T.get_thread_binding() // 32
            if warp == 0:
                T.reduce_sum(X[0, :], Y[0])
            elif warp == 1:
                T.reduce_max(X[1, :], Y[1])
            elif T.get_block_binding() == 0 and warp == 2:
                T.reduce_min(X[2, :], Y[2])

    x, y = integers(3, 40), torch.zeros(3)
    run(sums, device, x, y)
    assert_equal(y, [x[0].sum(), x[1].max(), x[2].min()])


def test_each_role_has_its_own_copy_of_a_fragment(device):
    @T.prim_func
    def pick(X: T.Tensor((2, 128)), Y: T.Tensor(2)):
        with T.Kernel(1, threads=256):
            row, filled = T.alloc_fragment(128, T.float32), T.alloc_barrier(256)

            @T.macro
            def work(group):
                with T.ws(group):
                    T.copy(X[group, :], row)
                    T.barrier_arrive(filled)
                    T.barrier_wait(filled, 0)
                    Y[group] = row[5]

            work(0)
            work(1)

    x, y = torch.arange(256.0).view(2, 128), torch.zeros(2)
    run(pick, device, x, y)
    assert_equal(y, x[:, 5])


def test_mistakes():
    def no_such_group(X):
        with T.ws(3):  # here
            pass

    def registers_cross(X):
        held = T.alloc_fragment((8, 8), T.float32)
        with T.ws(0):
            T.copy(X, held)
        with T.ws(1):
            for i, j in T.Parallel(8, 8):  # here
                held[i, j] += 1

    def some_roles_meet(X):
        with T.ws(0):
            T.clear(X)
        with T.ws(0, 1):
            T.fill(X, 1)  # here

    def no_barrier(X):
        T.tma_copy(X, T.alloc_shared((8, 8), T.float32))  # here

    for body, message in [
        (no_such_group, "384 threads are warpgroups 0 to 2"),
        (registers_cross, "This reads held, and other warps have the values"),
        (some_roles_meet, "Only some of the roles reach this"),
        (no_barrier, "needs a barrier"),
    ]:
        with refused(message):
            compile_body(body, threads=384)
