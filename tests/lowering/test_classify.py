import torch
from expecttest import assert_expected_inline
from language.harness import after, assert_equal, run

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.show import show_body
from torch_tilescale.lowering.passes.classify import classify_copies


def test_each_copy_gets_the_best_engine_that_fits(device):
    @T.prim_func
    def engines(X: T.Tensor((16, 64)), Rows: T.Tensor((32, 32)), Again: T.Tensor((16, 32))):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 32), T.float32)
            T.copy(X[0, 0], tile, annotations={T.WSID: "whole"})
            T.copy(X[0, 32], tile[0:8, :], annotations={T.WSID: "part"})
            T.copy(X[0, 1], tile[0:4, :], annotations={T.WSID: "misaligned"})
            for k in range(2):
                T.copy(tile, Rows[k * 16, 0], annotations={T.WSID: "moves on"})
                T.copy(tile, Again, annotations={T.WSID: "repeats"})

    assert_expected_inline(
        show_body(after(classify_copies, engines).body),
        """\
copy(src=X[0:+16, 0:+32], dst=tile, engine=tma)  # whole
copy(src=X[0:+8, 32:+32], dst=tile[0:+8, 0:+32], engine=cp_async)  # part
copy(src=X[0:+4, 1:+32], dst=tile[0:+4, 0:+32], engine=sync)  # misaligned
for k in serial(0, 2):  # loop_k
    copy(src=tile, dst=Rows[k * 16:+16, 0:+32], engine=tma)  # moves on
    copy(src=tile, dst=Again[0:+16, 0:+32], engine=sync)  # repeats
""",
    )
    x, rows, again = torch.randn(16, 64), torch.zeros(32, 32), torch.zeros(16, 32)
    run(engines, device, x, rows, again)
    assert_equal(again, torch.cat([x[:4, 1:33], x[4:8, 32:], x[8:, :32]]))
    assert_equal(rows, again.repeat(2, 1))
