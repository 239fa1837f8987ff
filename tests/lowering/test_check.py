import torch
from expecttest import assert_expected_inline
from language.harness import after, assert_equal, run

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.show import show_body
from torch_tilescale.lowering.passes.check import check


def test_guarded_and_unreached_indices_are_accepted(device):
    @T.prim_func
    def neighbours(X: T.Tensor(8), Y: T.Tensor(16)):
        with T.Kernel(1):
            tile = T.alloc_shared(8, T.float32)
            T.copy(X, tile)
            for i in T.Parallel(16):
                if i < 8:
                    Y[i] = tile[i]
            for j in T.Parallel(8):
                Y[8 + j] = tile[j - 1] if j > 0 else -1
            for k in range(8, 8):
                Y[0] = tile[k]

    assert_expected_inline(
        show_body(after(check, neighbours).body),
        """\
copy(src=X[0:+8], dst=tile, engine=tma)
for (i) in parallel(16):
    if i < 8:
        Y[i] = tile[i]
for (j) in parallel(8):
    Y[8 + j] = if_then_else(0 < j, tile[j - 1], -1.0)
for k in serial(8, 8):
    Y[0] = tile[k]
""",
    )
    x, y = torch.arange(8.0), torch.zeros(16)
    run(neighbours, device, x, y)
    assert_equal(y, [*x, -1, *x[:7]])
