import torch
from expecttest import assert_expected_inline
from language.harness import after, assert_equal, integers, run

import torch_tilescale.language as T
from torch_tilescale.lowering.passes.layouts import infer_layouts, layouts_for


def test_a_gemm_passes_its_layout_on(device):
    @T.prim_func
    def scaled(X: T.Tensor((64, 32), T.float16), R: T.Tensor(64), Y: T.Tensor((64, 64))):
        with T.Kernel(1):
            x, acc = T.alloc_shared((64, 32), T.float16), T.alloc_fragment((64, 64), T.float32)
            rows, columns = T.alloc_fragment(64, T.float32), T.alloc_fragment(64, T.float32)
            turned, free = (
                T.alloc_fragment((64, 64), T.float32),
                T.alloc_fragment((64, 32), T.float16),
            )
            T.copy(X, free)
            T.copy(free, x)
            T.copy(R, rows)
            T.copy(R, columns)
            T.gemm(x, x, acc, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                turned[j, i] = acc[i, j] * rows[i] + columns[j]
            T.copy(turned, Y)

    program = after(infer_layouts, scaled)
    layouts = layouts_for(program, [stmt.id for stmt in program.body], threads=128)
    assert_expected_inline(
        "".join(f"{k}: {v}\n" for k, v in layouts.items()),
        """\
acc: [4@t32 2@r2 8@t4] x [8@r4 4@t1 2@r1]
loop i: [4@t32 2@r2 8@t4] x [8@r4 4@t1 2@r1]
turned: [8@r4 4@t1 2@r1] x [4@t32 2@r2 8@t4]
rows: [4@t32 2@r1 8@t4]
columns: [8@r2 4@t1 2@r1]
free: [2@r8 32@t4] x [4@t1 8@r1]
""",
    )
    x, r, y = integers(64, 32), integers(64), torch.zeros(64, 64)
    run(scaled, device, x.half(), r, y)
    assert_equal(y.T, x @ x.T * r[:, None] + r)
