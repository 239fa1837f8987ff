import pytest
import torch

from tests.csrc.handwritten import (
    edited,
    kernel_text,
    make_spec,
    param,
    run,
    small_integers,
    wgmma_wrapper,
)
from torch_tilescale.runtime.emulator import EmulatorError

K = 128


def multiply(
    device,
    n,
    swizzle,
    trans_a=False,
    trans_b=False,
    *,
    a_in_registers=False,
    dtype=torch.bfloat16,
    accumulate=False,
    edit=None,
):
    a, b = small_integers(64, K, dtype=dtype), small_integers(K, n, dtype=dtype)
    out = torch.zeros(64, n)
    operand = "fragment + k / 4" if a_in_registers else "describe<TRANS_A>(a_tile, 64, k)"
    text = edited(kernel_text("wgmma"), "A_OPERAND", operand)
    spec = make_spec(
        wgmma_wrapper(n, dtype, trans_a, trans_b, a_in_registers)
        + (edited(text, *edit) if edit else text),
        [param("a", a), param("b", b), param("out", out, written=True)],
        threads=128,
        shared={"a_tile": 64 * K * 2, "b_tile": -(-n // 64) * 64 * K * 2},
        T=dtype,
        N=n,
        K=K,
        SWIZZLE=swizzle,
        TRANS_A=trans_a,
        TRANS_B=trans_b,
        ACCUMULATE=accumulate,
    )
    return run(spec, device, a, b, out)[2], a.float() @ b.float() + accumulate


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_every_swizzle_and_major_dimension(device, swizzle, trans_a, trans_b):
    assert torch.equal(*multiply(device, 128, swizzle, trans_a, trans_b))


@pytest.mark.parametrize(("n", "trans_b"), [(8, False), (8, True), (104, True), (256, False)])
def test_widths_in_float16_onto_an_accumulator(device, n, trans_b):
    assert torch.equal(
        *multiply(device, n, 128, trans_b=trans_b, dtype=torch.float16, accumulate=True)
    )


@pytest.mark.parametrize(("dtype", "trans_b"), [(torch.bfloat16, True), (torch.float16, False)])
def test_a_in_registers(device, dtype, trans_b):
    assert torch.equal(
        *multiply(device, 64, 128, trans_b=trans_b, a_in_registers=True, dtype=dtype)
    )


FAULTS = {
    "no proxy fence": (
        "ts::fence_proxy_async();",
        "",
        "a wgmma reads b_tile .* no fence_proxy_async",
    ),
    "no block barrier": ("ts::sync_block();", "", "writes b_tile .* a wgmma is still reading"),
    "no fence": ("ts::wgmma_fence();", "", "no wgmma_fence before it"),
    "accumulator written after the fence": (
        "ts::wgmma_fence();",
        "ts::wgmma_fence(); d[31] = 0;",
        "no wgmma_fence since it wrote the accumulators",
    ),
    "A written after the fence": (
        "ts::wgmma_fence();",
        "ts::wgmma_fence(); fragment[4] = 0;",
        "no wgmma_fence since it wrote the A registers",
    ),
    "A written in flight": (
        "ts::wgmma_commit();",
        "ts::wgmma_commit(); fragment[0] = 0;",
        "writes an A register of a pending wgmma",
    ),
    "no commit": ("ts::wgmma_commit();", "", "reads an accumulator of a pending wgmma"),
    "no wait": ("ts::wgmma_wait<0>();", "", "reads an accumulator of a pending wgmma"),
    "exit before the wait": ("ts::wgmma_wait<0>();", "return;", "exits with a wgmma still pending"),
    "a warp is absent": (
        "ts::wgmma_fence();",
        "if (thread >= 96) return; ts::wgmma_fence();",
        "only 3 of 4 warps have issued",
    ),
    "a lane is absent": (
        "ts::wgmma_fence();",
        "if (thread == 5) return; ts::wgmma_fence();",
        "wgmma needs all 32 lanes",
    ),
    "warps disagree": (
        "(b_tile, N, k)",
        "(b_tile - thread / 32 * 1024, N, k)",
        "differ from those of others",
    ),
    "past shared memory": (
        "(b_tile, N, k)",
        "(b_tile + 1024, N, k)",
        "a wgmma reads byte 32768 of shared memory, which has 32768",
    ),
}


@pytest.mark.parametrize(("old", "new", "message"), FAULTS.values(), ids=FAULTS)
def test_planted_fault(old, new, message):
    with pytest.raises(EmulatorError, match=message):
        multiply("cpu", 64, 128, a_in_registers=True, edit=(old, new))
