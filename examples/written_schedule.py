"""`x @ w.T`, with a schedule written out: one warp loads while two warpgroups multiply."""

from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T


def schedule(depth: int) -> T.WSSchedule:
    sync = T.WSSync
    load: list[Any] = [
        sync.producer_acquire("tiles"),
        "load_x",
        "load_w",
        sync.producer_commit("tiles"),
    ]
    # A slot is released one step late, so that its product can overlap the next.
    multiply: list[Any] = [
        sync.consumer_wait("tiles"),
        "product",
        sync.consumer_release("tiles", delay=1),
    ]
    return T.WSSchedule(
        num_warps=12,
        roles=[
            T.WSRole("loader", warps_lo=0, warps_hi=1, max_nreg=40),
            T.WSRole("math", warps_lo=4, warps_hi=12, max_nreg=232),
        ],
        pipelines=[T.WSPipeline("tiles", ["xs", "ws"], depth=depth)],
        scopes=[
            T.WSScope(T.WSScope.ROOT, {"loader": ["k"], "math": ["zero", "k", "store"]}),
            T.WSScope("k", {"loader": load, "math": multiply}),
        ],
        grid=T.WSGrid(persistent=True),
    )


@ts.jit
def written_schedule(x: Any, w: Any, depth: int = 4) -> Any:
    M, N, K = T.const("M, N, K")
    x: T.Tensor((M, K), T.bfloat16)
    w: T.Tensor((N, K), T.bfloat16)
    out = T.empty((M, N), T.bfloat16)
    with T.Kernel(T.ceildiv(M, 128), T.ceildiv(N, 256)) as (m, n):
        xs, ws = T.alloc_shared((128, 64), T.bfloat16), T.alloc_shared((256, 64), T.bfloat16)
        acc = T.alloc_fragment((128, 256), T.float32)
        T.annotate_ws_schedule(schedule(depth))
        T.clear(acc, annotations={T.WSID: "zero"})
        for k in T.serial(T.ceildiv(K, 64), annotations={T.WSID: "k"}):
            T.copy(x[m * 128, k * 64], xs, annotations={T.WSID: "load_x"})
            T.copy(w[n * 256, k * 64], ws, annotations={T.WSID: "load_w"})
            T.gemm(xs, ws, acc, transpose_B=True, annotations={T.WSID: "product"})
        T.copy(acc, out[m * 128, n * 256], annotations={T.WSID: "store"})
    return out


def inputs(M: int, N: int, K: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(rows, K, dtype=torch.bfloat16, device=device) for rows in (M, N)]


def reference(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w.T
