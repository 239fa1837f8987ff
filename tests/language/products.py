"""A plain GEMM of any tile, types and transposes, and its check."""

import torch

import torch_tilescale as ts
import torch_tilescale.language as T


def _stored(flipped, *pair):
    return pair[::-1] if flipped else pair


def matmul(
    tile,
    *,
    sizes=None,
    types=(torch.half, torch.half, torch.float),
    flips=(False, False),
    held="",
    threads=128,
    stages=3,
    **options,
):
    """`held` names the operands that are fragments."""
    (rows, columns, depth), (M, N, K) = tile, sizes or T.dynamic("M, N, K")
    (left, right, sums), (flip_a, flip_b) = types, flips
    alloc_a, alloc_b = (T.alloc_fragment if x in held else T.alloc_shared for x in "ab")

    @T.prim_func
    def kernel(
        A: T.Tensor(_stored(flip_a, M, K), left),
        B: T.Tensor(_stored(flip_b, K, N), right),
        C: T.Tensor((M, N), sums),
    ):
        with T.Kernel(T.ceildiv(M, rows), T.ceildiv(N, columns), threads=threads) as (x, y):
            a = alloc_a(_stored(flip_a, rows, depth), left)
            b = alloc_b(_stored(flip_b, depth, columns), right)
            acc = T.alloc_fragment((rows, columns), sums)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                T.copy(A[_stored(flip_a, x * rows, k * depth)], a)
                T.copy(B[_stored(flip_b, k * depth, y * columns)], b)
                T.gemm(a, b, acc, flip_a, flip_b, **options)  # here
            T.copy(acc, C[x * rows, y * columns])

    return kernel


def assert_multiplies(kernel, device, sizes, types=(torch.half,) * 2, flips=(False, False)):
    (m, n, k), operands = sizes, []
    a, b = (
        torch.randint(0 if types[0] is torch.uint8 else -2, 3, (m, k)),
        torch.randint(-2, 3, (k, n)),
    )
    for x, dtype, flipped in zip((a, b), types, flips, strict=False):
        operands.append((x.T.contiguous() if flipped else x).to(device, dtype))
    assert torch.equal(kernel(*operands).cpu().long(), a @ b)


def checked(device, tile, sizes, target=None, **options):
    kernel = ts.compile(matmul(tile, sizes=sizes, **options), out_idx=2, target=target)
    given = {name: options[name] for name in ("types", "flips") if name in options}
    assert_multiplies(kernel, device, sizes, **given)
    return kernel
