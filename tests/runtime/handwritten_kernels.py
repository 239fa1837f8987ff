"""Two small kernels written directly in CUDA, to test the runtime apart from the compiler."""

from torch_tilescale.lowering.launch import (
    KernelSpec,
    PointerArg,
    ScalarArg,
    ScalarParam,
    SharedBlock,
    TensorMapArg,
    TensorParam,
)
from torch_tilescale.lowering.schedule.model import WSGrid, WSSchedule

# y[:n] = factor * x, and y[n:] = -1. One element to a thread.
SCALE = KernelSpec(
    name="scale",
    source="""
#include "tilescale.cuh"
extern "C" __global__ void __launch_bounds__(128, 1)
scale(float* x, float* y, float factor, int n, int64_t step, int extra) {
  const int i = ts::block_index() * 128 + ts::thread_index();
  if (i < n + extra) y[i] = i < n ? factor * x[i * step] : -1.0f;
}
""",
    arch="sm_90a",
    params=(
        TensorParam("x", "float32", ("n",), ("step",), aligned=False, written=False),
        TensorParam("y", "float32", (("+", "n", "extra"),), (1,), aligned=False, written=True),
        ScalarParam("factor", "float32"),
        ScalarParam("extra", "int32"),
    ),
    args=(
        PointerArg("x"),
        PointerArg("y"),
        ScalarArg("factor", "float32"),
        ScalarArg("n", "int32"),
        ScalarArg("step", "int64"),
        ScalarArg("extra", "int32"),
    ),
    blocks=("//", ("+", ("+", "n", "extra"), 127), 128),
    threads=128,
    cluster=1,
    shared_bytes=0,
    shared=(),
    schedule=WSSchedule(4, [], [], []),
)

# dst = src, cut or padded with zeros to dst's shape, for up to 32 columns. Persistent clusters of
# two blocks move tiles of 8 rows through shared memory. Some tiles always lie past dst's end.
RESIZE = KernelSpec(
    name="resize",
    source="""
#include "tilescale.cuh"
extern "C" __global__ void __launch_bounds__(128, 1)
resize(int rows, const __grid_constant__ CUtensorMap src, const __grid_constant__ CUtensorMap dst) {
  void* tile = ts::shared_memory(0);
  uint64_t* full = (uint64_t*)ts::shared_memory(65536);
  if (ts::thread_index() == 0) {
    ts::mbarrier_init(full, 1);
    ts::fence_barrier_init();
  }
  ts::sync_block();
  if (ts::thread_index() == 0) {
    int parity = 0;
    for (int t = ts::block_index(); t < (rows / 16 + 1) * 2; t += ts::block_count(), parity ^= 1) {
      ts::arrive_expect_bytes(full, 1024);
      ts::tma_load(tile, (uint64_t)&src, full, 0, t * 8);
      ts::wait(full, parity);
      ts::tma_store(tile, (uint64_t)&dst, 0, t * 8);
      ts::tma_store_commit();
      ts::tma_store_wait_read<0>();
    }
  }
}
""",
    arch="sm_90a",
    params=(
        TensorParam("src", "float32", ("r", "c"), ("src_pitch", 1), aligned=True, written=False),
        TensorParam("dst", "float32", ("rows", "cols"), ("pitch", 1), aligned=True, written=True),
    ),
    args=(
        ScalarArg("rows", "int32"),
        TensorMapArg("src", (8, 32), 128),
        TensorMapArg("dst", (8, 32), 128),
    ),
    blocks=("*", ("+", ("//", "rows", 16), 1), 2),
    threads=128,
    cluster=2,
    shared_bytes=65544,  # Over 48 KB, which the driver refuses unless asked.
    shared=(SharedBlock("tile", 0, 1024), SharedBlock("full", 65536, 8)),
    schedule=WSSchedule(4, [], [], [], grid=WSGrid(persistent=True, cluster=2)),
)
