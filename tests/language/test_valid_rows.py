import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T


def square_some_rows(dtype, width, prefer):
    @T.prim_func
    def kernel(A: T.Tensor((128, 64), T.float16), C: T.Tensor((120, width), dtype), rows: T.int32):
        with T.Kernel(1):
            a = T.alloc_shared((128, 64), T.float16)
            acc = T.alloc_fragment((128, 128), T.float32)
            T.copy(A, a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C[3, 0], valid_rows=rows, prefer_instruction=prefer)

    return ts.compile(kernel)


@pytest.mark.parametrize(
    "dtype, width, prefer",
    [
        (torch.half, 120, None),
        (torch.half, 121, None),
        (torch.float, 120, None),
        (torch.float, 120, "tma"),
    ],
)
def test_other_rows_keep_their_values(device, dtype, width, prefer):
    kernel = square_some_rows(dtype, width, prefer)
    a = torch.randint(-2, 3, (128, 64), device=device).half()
    for rows in (-(2**31), 0, 1, 16, 77, 2**31 - 1):
        c = torch.full((120, width), 999, device=device, dtype=dtype)
        expected, count = c.clone(), min(max(rows, 0), 117)
        expected[3 : 3 + count] = (a.float() @ a.float().T)[:count, :width]
        kernel(a, c, rows)
        assert torch.equal(c, expected)


def test_it_is_only_for_stores_of_fragments():
    def kernel(A: T.Tensor((8, 8))):
        with T.Kernel(1):
            T.copy(A, T.alloc_shared((8, 8), T.float32), valid_rows=3)

    with pytest.raises(ts.ProgramError, match="valid_rows is for a copy from a fragment"):
        T.prim_func(kernel)
