"""Programs with ids, for schedules to place. They share a signature, and `n` and `m` set their trip
counts, so that one build serves every count. Each comes with its result in torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import torch_tilescale.language as T

STEP, STEPS = 32, 24
M, N = T.dynamic("M, N")
Left, Right = T.Tensor((M, STEP * STEPS), "float16"), T.Tensor((STEP * STEPS, N), "float16")
Result = T.Tensor((M, N), "float32")


@dataclass(frozen=True)
class Subject:
    program: object
    expected: Callable


def named(name):
    return {T.WSID: name}


def piece(a, b, i, j=None):
    """The product of `a`'s step `i` and `b`'s step `j`."""
    return a.split(STEP, dim=1)[i] @ b.split(STEP)[i if j is None else j]


def total(a, b, terms):
    return sum(terms, a.new_zeros(len(a), b.shape[1]))


def products(steps):
    return lambda a, b, n, m: total(a, b, (piece(a, b, k) for k in steps(n, m)))


@T.macro
def tiles(rows=64):
    a = T.alloc_shared((rows, STEP), "float16")
    b = T.alloc_shared((STEP, 64), "float16")
    acc = T.alloc_fragment((rows, 64), "float32")
    return a, b, acc


def gemm(prefer=None, rows=64):
    @T.prim_func
    def gemm(A: Left, B: Right, C: Result, n: T.int32, m: T.int32):
        with T.Kernel(T.ceildiv(M, rows), T.ceildiv(N, 64)) as (x, y):
            a, b, acc = tiles(rows)
            T.clear(acc, annotations=named("zero"))
            for k in T.serial(n, annotations=named("k")):
                T.copy(A[x * rows, k * STEP], a, prefer_instruction=prefer, annotations=named("a"))
                T.copy(B[k * STEP, y * 64], b, annotations=named("b"))
                T.gemm(a, b, acc, annotations=named("mma"))
            T.copy(acc, C[x * rows, y * 64], annotations=named("out"))

    return Subject(gemm, products(lambda n, m: range(n)))


def nested():
    """The inner loop's length changes from one outer iteration to the next, and may be 0."""

    @T.prim_func
    def nested(A: Left, B: Right, C: Result, n: T.int32, m: T.int32):
        with T.Kernel(T.ceildiv(M, 64), T.ceildiv(N, 64)) as (x, y):
            a, b, acc = tiles()
            T.clear(acc, annotations=named("zero"))
            for i in T.serial(n, annotations=named("i")):
                T.copy(B[i * STEP, y * 64], b, annotations=named("b"))
                for j in T.serial((i + x + 1) % 3 * m, annotations=named("j")):
                    T.copy(A[x * 64, j * STEP], a, annotations=named("a"))
                    T.gemm(a, b, acc, annotations=named("mma"))
            T.copy(acc, C[x * 64, y * 64], annotations=named("out"))

    def expected(a, b, n, m):
        def strip(x, a):
            pairs = ((j, i) for i in range(n) for j in range((i + x + 1) % 3 * m))
            return total(a, b, (piece(a, b, *pair) for pair in pairs))

        return torch.cat([strip(x, rows) for x, rows in enumerate(a.split(64))])

    return Subject(nested, expected)


def counting():
    """A `while` loop. The product's guard reads a copy of the counter, which can lag behind it."""

    @T.prim_func
    def counting(A: Left, B: Right, C: Result, n: T.int32, m: T.int32):
        with T.Kernel(T.ceildiv(M, 64), T.ceildiv(N, 64)) as (x, y):
            a, b, acc = tiles()
            i, k = T.alloc_local(1, "int32"), T.alloc_local(1, "int32")
            T.clear(i, annotations=named("start"))
            T.clear(acc, annotations=named("zero"))
            with T.ws_op("k"):
                while i[0] < n:
                    T.copy(i[0], k[0], annotations=named("hold"))
                    with T.ws_op("next"):
                        i[0] = i[0] + 1
                    T.copy(A[x * 64, k[0] * STEP], a, annotations=named("a"))
                    T.copy(B[k[0] * STEP, y * 64], b, annotations=named("b"))
                    if k[0] != m:
                        T.gemm(a, b, acc, annotations=named("mma"))
            T.copy(acc, C[x * 64, y * 64], annotations=named("out"))

    return Subject(counting, products(lambda n, m: (k for k in range(n) if k != m)))


def guarded(stale=False):
    """With `stale`, an iteration that loads no `b` uses the one before."""

    @T.prim_func
    def guarded(A: Left, B: Right, C: Result, n: T.int32, m: T.int32):
        with T.Kernel(T.ceildiv(M, 64), T.ceildiv(N, 64)) as (x, y):
            a, b, acc = tiles()
            T.clear(acc, annotations=named("zero"))
            if m != 2:
                for k in T.serial(n, annotations=named("k")):
                    T.copy(A[x * 64, k * STEP], a, annotations=named("a"))
                    if k % 3 != 1:
                        T.copy(B[k * STEP, y * 64], b, annotations=named("b"))
                    if stale or k % 3 != 1:
                        T.gemm(a, b, acc, annotations=named("mma"))
            T.copy(acc, C[x * 64, y * 64], annotations=named("out"))

    def expected(a, b, n, m):
        steps = [k for k in range(n) if m != 2 and (stale or k % 3 != 1)]
        return total(a, b, (piece(a, b, k, k - (k % 3 == 1)) for k in steps))

    return Subject(guarded, expected)


def two_loops():
    @T.prim_func
    def two_loops(A: Left, B: Right, C: Result, n: T.int32, m: T.int32):
        with T.Kernel(T.ceildiv(M, 64), T.ceildiv(N, 64)) as (x, y):
            a, b, acc = tiles()
            T.clear(acc, annotations=named("zero"))
            for j in T.serial(3, 3 + m, annotations=named("j")):
                T.copy(A[x * 64, j * STEP], a, annotations=named("a0"))
                T.copy(B[j * STEP, y * 64], b, annotations=named("b0"))
                T.gemm(a, b, acc, annotations=named("mma0"))
            for k in T.serial(n, annotations=named("k")):
                T.copy(A[x * 64, k * STEP], a, annotations=named("a"))
                T.copy(B[k * STEP, y * 64], b, annotations=named("b"))
                T.gemm(a, b, acc, annotations=named("mma"))
            T.copy(acc, C[x * 64, y * 64], annotations=named("out"))

    return Subject(two_loops, products(lambda n, m: [*range(3, 3 + m), *range(n)]))


def chained(rows=64):
    """Attention's shape: a product, some arithmetic on it, and a product with the result."""

    @T.prim_func
    def chained(A: Left, B: Right, C: Result, n: T.int32, m: T.int32):
        with T.Kernel(T.ceildiv(M, rows), T.ceildiv(N, 64)) as (x, y):
            a, b, acc = tiles(rows)
            key = T.alloc_shared((STEP, STEP), "float16")
            s = T.alloc_fragment((rows, STEP), "float32")
            p = T.alloc_fragment((rows, STEP), "float16")
            T.copy(A[x * rows, 0], a, annotations=named("a"))
            T.clear(acc, annotations=named("zero"))
            for k in T.serial(n, annotations=named("k")):
                T.copy(B[k * STEP, 0], key, annotations=named("key"))
                T.gemm(a, key, s, clear_accum=True, annotations=named("score"))
                for i, j in T.Parallel(rows, STEP, annotations=named("bend")):
                    p[i, j] = T.max(s[i, j], 0) + k
                T.copy(B[k * STEP, y * 64], b, annotations=named("b"))
                T.gemm(p, b, acc, annotations=named("mma"))
            T.copy(acc, C[x * rows, y * 64], annotations=named("out"))

    def expected(a, b, n, m):
        steps = enumerate(b.split(STEP)[:n])
        return total(a, b, (((a[:, :STEP] @ v[:, :STEP]).relu() + k) @ v for k, v in steps))

    return Subject(chained, expected)


def scaled():
    """An operand is worked on between its load and its product. The inner loop's length is `k`'s."""

    @T.prim_func
    def scaled(A: Left, B: Right, C: Result, n: T.int32, m: T.int32):
        with T.Kernel(T.ceildiv(M, 64), T.ceildiv(N, 64)) as (x, y):
            a, b, acc = tiles()
            raw = T.alloc_shared((64, STEP), "float16")
            factor = T.alloc_local(1, "int32")
            T.clear(acc, annotations=named("zero"))
            for k in T.serial(n, annotations=named("k")):
                with T.ws_op("factor"):
                    factor[0] = 1
                    for step in T.serial(k, k + 2):
                        factor[0] += T.min(step, 2)
                T.copy(A[x * 64, k * STEP], raw, annotations=named("raw"))
                for i, j in T.Parallel(64, STEP, annotations=named("a")):
                    a[i, j] = raw[i, j] * factor[0]
                T.copy(B[k * STEP, y * 64], b, annotations=named("b"))
                T.gemm(a, b, acc, annotations=named("mma"))
            T.copy(acc, C[x * 64, y * 64], annotations=named("out"))

    def expected(a, b, n, m):
        return total(a, b, (piece(a, b, k) * (1 + min(k, 2) + min(k + 1, 2)) for k in range(n)))

    return Subject(scaled, expected)


def in_memory():
    """The threads update a slot in place, then pass values through a shared tile and the result."""

    @T.prim_func
    def in_memory(A: Left, B: Right, C: Result, n: T.int32, m: T.int32):
        with T.Kernel(T.ceildiv(M, 64), T.ceildiv(N, 64)) as (x, y):
            a, b, acc = tiles()
            held = T.alloc_shared((64, 64), "float32")
            T.clear(C[x * 64 : x * 64 + 64, y * 64 : y * 64 + 64], annotations=named("zero"))
            for k in T.serial(n, annotations=named("k")):
                T.copy(A[x * 64, k * STEP], a, annotations=named("a"))
                T.copy(B[k * STEP, y * 64], b, annotations=named("b"))
                for j, i in T.Parallel(STEP, 64, annotations=named("double")):
                    a[i, j] *= 2
                T.gemm(a, b, acc, clear_accum=True, annotations=named("mma"))
                T.copy(acc, held, annotations=named("hold"))
                for j, i in T.Parallel(64, 64, annotations=named("add")):
                    C[x * 64 + i, y * 64 + j] += held[i, j]

    return Subject(in_memory, products(lambda n, m: 2 * [*range(n)]))
