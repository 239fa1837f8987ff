import pytest
import torch
from language.harness import assert_equal, compile_body, integers, refused, run

import torch_tilescale as ts
import torch_tilescale.language as T

TYPES = ["int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]


def _update_all(place, value):
    for column, update in enumerate((T.atomic_add, T.atomic_max, T.atomic_min)):
        update(place(column), value)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_has_every_update(device, dtype):
    @T.prim_func
    def kernel(X: T.Tensor(32, dtype), Y: T.Tensor((2, 4), dtype)):
        with T.Kernel(1, threads=32):
            value, tile = X[T.get_thread_binding()], T.alloc_shared(4, dtype)
            T.fill(tile, 3)
            _update_all(lambda column: tile[column], value)
            _update_all(lambda column: Y[0, column], value)
            T.atomic_store(tile[3], T.atomic_load(Y[0, 3]) + 1)
            T.copy(tile, Y[1, :])

    numbers = torch.arange(32) % 7 + (1 if dtype.startswith("u") else -2)
    x, y = (t.to(getattr(torch, dtype)) for t in (numbers, torch.full((2, 4), 3)))
    assert run(kernel, device, x, y).get_cubin()
    found = [numbers.sum() + 3, numbers.max(), numbers.min()]
    assert y.tolist() == [[*found, 3], [*found, 4]]
    assert ts.compile(kernel, target="sm_80").get_cubin()


def test_each_thread_draws_one_ticket(device):
    @T.prim_func
    def draw(Next: T.Tensor(1, T.int32), Drawn: T.Tensor(400, T.int32)):
        with T.Kernel(3):
            ticket = T.atomic_add(Next[0], 1, return_prev=True)
            Drawn[ticket] = ticket + 1
            # Outside a tensor, nothing is updated and the old value is 0.
            T.atomic_add(Drawn[399], 1 + T.atomic_max(Next[1 + ticket], 5, return_prev=True))

    counter, drawn = torch.zeros(1, dtype=torch.int32), torch.zeros(400, dtype=torch.int32)
    run(draw, device, counter, drawn)
    assert (counter.item(), drawn.tolist()) == (384, [*range(1, 385), *[0] * 15, 384])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_tiles_are_updated_once_and_clipped(device, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((3, 16, 32), dtype), Y: T.Tensor((5, 12, 32), dtype)):
        with T.Kernel(3) as block:
            shared, held = T.alloc_shared((16, 32), dtype), T.alloc_fragment((16, 32), T.float32)
            T.copy(X[block, 0, 0], shared)
            T.copy(shared, held)
            T.atomic_add(Y[0, 0, 0], shared, use_tma=True)
            T.atomic_add(Y[1, 0:16, :], held, memory_order="release")
            T.atomic_max(Y[2, 0:16, :], X[block, 0, 0])
            T.atomic_min(Y[3, :, :], -block)
            for i, j in T.Parallel(16, 8):
                T.atomic_addx4(Y[4, i, j * 4], shared[i, j * 4])

    x, y = integers(3, 16, 32, dtype=dtype), torch.zeros(5, 12, 32, dtype=dtype)
    run(kernel, device, x, y)
    total, most = x.sum(0)[:12], x.amax(0)[:12].relu()
    assert_equal(y, torch.stack([total, total, most, torch.full_like(most, -2), total]))


def test_the_last_block_sees_what_the_others_released(device):
    @T.prim_func
    def total(X: T.Tensor((6, 256)), Parts: T.Tensor((6, 256)), Done: T.Tensor(1, T.int32)):
        with T.Kernel(6) as block:
            is_last, sums = T.alloc_shared(1, T.bool), T.alloc_fragment(256, T.float32)
            T.copy(X[block, :], Parts[block, :])
            if T.get_thread_binding() == 127:
                is_last[0] = T.atomic_add(Done[0], 1, "acq_rel", return_prev=True) == 5
            if is_last[0]:
                T.reduce_sum(Parts, sums, dim=0)
                T.copy(sums, Parts[0, :])

    x, parts = integers(6, 256), torch.zeros(6, 256)
    source = run(total, device, x, parts, torch.zeros(1, dtype=torch.int32)).get_kernel_source()
    assert_equal(parts[0], x.sum(0))
    # One thread's fence covers the others' stores only if they have met it.
    assert source.index("NamedBarrier<128>") < source.index("fence_memory")


def test_a_while_condition_may_load_atomically(device):
    @T.prim_func
    def count(Counter: T.Tensor(1, T.int32)):
        with T.Kernel(1, threads=32):
            if T.get_thread_binding() == 0:
                while T.atomic_load(Counter[0], "acquire") < 5:
                    T.atomic_add(Counter[0], 2)

    counter = torch.zeros(1, dtype=torch.int32)
    run(count, device, counter)
    assert counter.item() == 6


def test_mistakes():
    def wrong_order(X):
        T.atomic_store(X[0, 0], 1, "acquire")  # here

    def old_tile(X):
        T.atomic_add(X, 1, return_prev=True)  # here

    def wrong_shape(X):
        T.atomic_max(X, T.alloc_shared((8, 4), T.float32))  # here

    def replicated(X):
        old = T.alloc_fragment(8, T.float32)
        T.reduce_sum(X, old)
        for i in T.Parallel(8):
            old[i] += T.atomic_add(X[i, 0], 1, return_prev=True)  # here

    for body, message in [
        (wrong_order, "memory_order is 'acquire'; T.atomic_store takes one of"),
        (old_tile, "return_prev is for one element"),
        (wrong_shape, r"tile of shape \(8, 8\) for X, and got shared shared\(8, 4\)"),
        (replicated, "only one of them can get this result"),
    ]:
        with refused(message):
            compile_body(body)
