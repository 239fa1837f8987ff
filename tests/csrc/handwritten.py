"""Specs for the hand-written kernels that exercise the primitives."""

from pathlib import Path

import torch

from torch_tilescale.lowering.launch import (
    KernelSpec,
    PointerArg,
    ScalarArg,
    SharedBlock,
    TensorMapArg,
    TensorParam,
)
from torch_tilescale.lowering.schedule.model import WSRole, WSSchedule
from torch_tilescale.runtime.executable import Executable, dtype_name

C_TYPES = {
    torch.bfloat16: "nv_bfloat16",
    torch.float16: "half",
    torch.float32: "float",
    torch.int32: "int",
}


def kernel_text(name):
    return (Path(__file__).parent / "kernels" / f"{name}.cu").read_text()


def edited(text, old, new):
    assert text.count(old) == 1, f"{old!r} occurs {text.count(old)} times"
    return text.replace(old, new)


def param(name, tensor, written=False):
    return TensorParam(
        name, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), False, written
    )


def make_spec(
    text, params, args=None, *, threads, blocks=1, cluster=1, shared=(), roles=(), **constants
):
    """`text` defines `kernel`. `shared` maps names to sizes; each name becomes a pointer to its bytes."""
    lines = ['#include "tilescale.cuh"']
    for name, value in constants.items():
        is_type = isinstance(value, torch.dtype)
        lines.append(
            f"using {name} = {C_TYPES[value]};"
            if is_type
            else f"constexpr int {name} = {int(value)};"
        )
    layout, end = [], 0
    for name, size in dict(shared).items():
        layout.append(SharedBlock(name, end, size))
        lines.append(f"#define {name} static_cast<uchar*>(ts::shared_memory({end}))")
        end += size
    lines += ["#define BARRIER(array, index) (reinterpret_cast<uint64_t*>(array) + (index))", text]
    return KernelSpec(
        name="kernel",
        source="\n".join(lines),
        arch="sm_90a",
        params=tuple(params),
        args=tuple(PointerArg(p.name) for p in params) if args is None else tuple(args),
        blocks=blocks,
        threads=threads,
        cluster=cluster,
        shared_bytes=end,
        shared=tuple(layout),
        schedule=WSSchedule(-(-threads // 128) * 4, roles, (), ()),
    )


def run(spec, device, *tensors):
    """Returns what the kernel left in copies of the tensors. It must also build for the GPU."""
    executable = Executable(spec)
    assert executable.build().binary.startswith(b"\x7fELF")
    copies = [tensor.to(device, copy=True) for tensor in tensors]
    executable(*copies)
    return [tensor.cpu() for tensor in copies]


def wgmma_wrapper(n, dtype, trans_a=False, trans_b=False, a_in_registers=False):
    """Defines `mma(d, a, b, accumulate)`, in the way that the compiler prints one."""
    count, c_type = n // 2, C_TYPES[dtype]
    ptx_type = "bf16" if dtype is torch.bfloat16 else "f16"
    accumulators = ", ".join(f"%{i}" for i in range(count))
    if a_in_registers:
        a_type, twin = "const uint*", f"wgmma_rs<{n}, {c_type}, {trans_b:d}>"
        a_text = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        a_inputs, flags = ", ".join(f'"r"(a[{i}])' for i in range(4)), f"{trans_b:d}"
    else:
        a_type, twin = "uint64_t", f"wgmma_ss<{n}, {c_type}, {trans_a:d}, {trans_b:d}>"
        a_text, a_inputs, flags = f"%{count + 2}", '"l"(a)', f"{trans_a:d}, {trans_b:d}"
    return f"""
TS_DEVICE void mma(float* d, {a_type} a, uint64_t b, int accumulate) {{
#ifdef TS_EMULATOR
  ts::{twin}(d, a, b, accumulate);
#else
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{ptx_type}.{ptx_type} "
               "{{{accumulators}}}, {a_text}, %{count}, p, 1, 1, {flags}; }}"
               : {", ".join(f"TS_ACC4(d, {i})" for i in range(0, count, 4))}
               : "l"(b), "r"(accumulate), {a_inputs});
#endif
}}
"""


def small_integers(*shape, dtype=torch.bfloat16):
    """Their products sum exactly in any order, so the twin and the GPU must agree to the bit."""
    return torch.randint(-4, 5, shape).to(dtype)


def gemm_operands(m, n, k):
    return small_integers(m, k), small_integers(n, k), torch.full((m, n), torch.nan).bfloat16()


def product(a, b):
    return (a.float() @ b.float().T).bfloat16()


def gemm_spec(text=None, cluster=1):
    """The kernel of kernels/gemm.cu, or an edited `text` of it, on two persistent clusters."""
    params = [
        TensorParam(name, "bfloat16", shape, (f"{name}_pitch", 1), True, name == "c")
        for name, shape in (("a", ("M", "K")), ("b", ("N", "K")), ("c", ("M", "N")))
    ]
    args = [
        TensorMapArg("a", (128, 64), 128),
        TensorMapArg("b", (128 // cluster, 64), 128),
        TensorMapArg("c", (64, 64), 128),
        *(ScalarArg(name, "int32") for name in "MNK"),
    ]
    depth, tile = 3, 128 * 64 * 2
    return make_spec(
        wgmma_wrapper(128, torch.bfloat16) + (text or kernel_text("gemm")),
        params,
        args,
        threads=384,
        blocks=2 * cluster,
        cluster=cluster,
        shared={
            "a_tiles": depth * tile,
            "b_tiles": depth * tile,
            "c_tiles": 2 * tile,
            "ab_full": 8 * depth,
            "ab_empty": 8 * depth,
        },
        roles=[
            WSRole("producer", warps_lo=0, warps_hi=4),
            WSRole("consumer", warps_lo=4, warps_hi=12),
        ],
        DEPTH=depth,
        CLUSTER=cluster,
    )


def body_spec(body, x, out, *, threads=128, shared=None, **options):
    """A kernel of a few statements, which see `x`, `out`, `thread` and `block`."""
    text = f"""
extern "C" __global__ void __launch_bounds__({threads}, 1) kernel(const {C_TYPES[x.dtype]}* x, {C_TYPES[out.dtype]}* out) {{
  const int thread = ts::thread_index(), block = ts::block_index();
  {body}
}}
"""
    params = [param("x", x), param("out", out, written=True)]
    return make_spec(
        text, params, threads=threads, shared=shared or {"buffer": 2048, "flags": 16}, **options
    )


def run_body(body, device, x, out, **options):
    return run(body_spec(body, x, out, **options), device, x, out)[1]


def integers(count):
    return torch.arange(count, dtype=torch.int32)
