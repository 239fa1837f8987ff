import torch
from expecttest import assert_expected_inline
from language.harness import after, assert_equal, integers, run

import torch_tilescale.language as T
from torch_tilescale.lowering.ir import walk
from torch_tilescale.lowering.ir.nodes import Group
from torch_tilescale.lowering.ir.show import show_body
from torch_tilescale.lowering.passes.select import select_instructions


def selected(program, name):
    statements = walk.walk(after(select_instructions, program).body)
    return show_body(next(s.body for s in statements if isinstance(s, Group) and s.id == name))


def in_one_role(*names):
    role, root = T.WSRole("all", warps_lo=0, warps_hi=4), T.WSScope(T.WSScope.ROOT, {"all": names})
    T.annotate_ws_schedule(T.WSSchedule(4, [role], [], [root]))


@T.prim_func
def narrow(X: T.Tensor(510), Y: T.Tensor(512, T.float16)):
    with T.Kernel(1):
        in_one_role("copy")
        T.copy(X[0], Y, annotations={T.WSID: "copy"})


def test_a_copy_is_wide_except_at_an_edge(device):
    assert_expected_inline(
        selected(narrow, "copy"),
        """\
block(accesses=(threads read X, threads write Y), lag=0):
    declare(buffer=X.in4)
    if thread < 127:
        call(name=ts::copy_vector<16>, args=(address_of(X.in4[0]), address_of(X[thread * 4])))
    else:
        for i in unroll(0, 4):
            X.in4[i] = if_then_else((0 <= ((thread * 4) + i)) and (((thread * 4) + i) < 510), X[(thread * 4) + i], 0.0)
    declare(buffer=Y.out4)
    for i in unroll(0, 2):
        call(name=ts::round_pair, args=(address_of(Y.out4[2 * i]), X.in4[2 * i], X.in4[(2 * i) + 1]))
    call(name=ts::copy_vector<8>, args=(address_of(Y[thread * 4]), address_of(Y.out4[0])))
""",
    )
    x, y = torch.randn(510), torch.ones(512).half()
    run(narrow, device, x, y)
    assert_equal(y, [*x, 0, 0])


@T.prim_func
def square(X: T.Tensor((64, 64), T.float16), Y: T.Tensor((64, 64))):
    with T.Kernel(1):
        x, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
        in_one_role("load", "gemm", "store")
        T.copy(X, x, annotations={T.WSID: "load"})
        T.gemm(x, x, acc, clear_accum=True, annotations={T.WSID: "gemm"})
        T.copy(acc, Y, annotations={T.WSID: "store"})


def test_a_gemm_steps_its_descriptors_along_k(device):
    assert_expected_inline(
        selected(square, "gemm"),
        """\
block(accesses=(wgmma read x, wgmma write acc), lag=0):
    x_descriptor = ts::afresh(ts::matrix_descriptor<128, 16>(address_of(x[0])))
    x_descriptor = ts::afresh(ts::matrix_descriptor<128, 8192>(address_of(x[0])))
    call(name=ts::pin<32>, args=(address_of(acc[0])))
    call(name=ts::wgmma_fence)
    for depth in unroll(0, 4):
        call(name=wgmma_64x64_f16_nt, args=(address_of(acc[0]), ts::advance(x_descriptor, depth * 32), ts::advance(x_descriptor, depth * 2048), depth > 0))
    call(name=ts::wgmma_commit)
""",
    )
    x, y = integers(64, 64), torch.zeros(64, 64)
    run(square, device, x.half(), y)
    assert_equal(y, x @ x)
