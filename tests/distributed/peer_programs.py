"""Tile programs that reach a peer, for one process as its own peer and for real groups."""

import torch_tilescale.language as T


def next_rank():
    return (T.get_rank() + 1) % T.get_num_ranks()


def fetch(shape, tile, steps=3, dtype="float32", **options):
    """Y = the next rank's X, through a pipelined shared tile."""

    @T.prim_func
    def fetch(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype)):
        with T.Kernel(T.ceildiv(shape[0], tile[0] * steps)) as b:
            held = T.alloc_shared(tile, dtype)
            for k in T.Pipelined(steps):
                T.copy(X[(b * steps + k) * tile[0], 0], held, src_pe=next_rank(), **options)  # here
                T.copy(held, Y[(b * steps + k) * tile[0], 0])

    return fetch


def send(shape, tile, space=None, dtype="float32", **options):
    """The next rank's Y = X, directly or through a tile."""

    @T.prim_func
    def send(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype)):
        with T.Kernel(T.ceildiv(shape[0], tile[0])) as b:
            row = b * tile[0]
            if space is None:
                T.copy(X[row : row + tile[0], 0 : tile[1]], Y[row, 0], dst_pe=next_rank())
            else:
                held = getattr(T, f"alloc_{space}")(tile, dtype)
                T.copy(X[row, 0], held)
                T.copy(held, Y[row, 0], dst_pe=next_rank(), **options)  # here

    return send


def remote_product(peer=next_rank):
    @T.prim_func
    def product(
        A: T.Tensor((64, 256), "bfloat16"),
        B: T.Tensor((256, 64), "bfloat16"),
        C: T.Tensor((64, 64), "bfloat16"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 64), "bfloat16"), T.alloc_shared((64, 64), "bfloat16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(4):
                T.copy(A[0, k * 64], a, src_pe=peer())
                T.copy(B[k * 64, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[0, 0], dst_pe=peer())

    return product


def handover(n):
    """Puts X in the next rank's inbox, and doubles what arrives in its own."""

    @T.prim_func
    def handover(X: T.Tensor(n), inbox: T.Tensor(n), flag: T.Tensor(1, "int32"), Y: T.Tensor(n)):
        with T.Kernel(1):
            held = T.alloc_shared(n, "float32")
            T.put_block(T.address_of(X[0]), T.address_of(inbox[0]), n, next_rank())
            if T.get_thread_binding() == 0:
                T.st(flag[0], 1, sem="release", dst_pe=next_rank())
                T.wait_eq(flag[0], 1)
            T.copy(inbox, held)
            for i in T.Parallel(n):
                Y[i] = 2 * held[i]

    return handover


def rounds(count):
    """In each round every rank adds to all the totals, and then notes its own."""

    @T.prim_func
    def rounds(
        total: T.Tensor(1, "int32"), barrier: T.Tensor(4, "int32"), seen: T.Tensor(count, "int32")
    ):
        with T.Kernel(1, threads=32):
            peer = T.get_thread_binding()
            for step in T.serial(count):
                if peer < T.get_num_ranks():
                    T.atomic_add(total[0], T.get_rank() + 1, dst_pe=peer)
                T.barrier_blocks(barrier)
                seen[step] = total[0]
                T.fence_sys()
                T.sync_blocks(barrier)

    return rounds


def waiter():
    @T.prim_func
    def waiter(flag: T.Tensor(1, "int32"), peer: T.int32):
        with T.Kernel(1, threads=32):
            T.wait_ge(flag[0], 1, peer)

    return waiter


def square_of_a_peers():
    """The only tile needs the inbox at once, through a producer."""
    Shard, Inbox = T.Tensor((64, 256), "bfloat16"), T.Tensor((1, 64, 256), "bfloat16")

    @T.prim_func
    def square(X: Shard, inbox: Inbox, Y: T.Tensor((64, 64))):
        with T.Kernel(1):
            x, acc = T.alloc_shared((64, 64), "bfloat16"), T.alloc_fragment((64, 64), "float32")
            T.gather_from_peers(X, inbox)
            T.clear(acc)
            for k in T.Pipelined(4):
                T.copy(inbox[0, 0, k * 64], x)
                T.gemm(x, x, acc, transpose_B=True)
            T.copy(acc, Y)

    return square
