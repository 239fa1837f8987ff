from dataclasses import replace

import pytest
import torch

from tests.csrc.handwritten import edited, make_spec, param, run
from torch_tilescale.lowering.launch import PointerArg, TensorMapArg
from torch_tilescale.runtime.emulator import EmulatorError

# Tests plant their faults at the comment.
KERNEL = """
extern "C" __global__ void __launch_bounds__(32, 1) kernel(const __grid_constant__ CUtensorMap x, int* out) {
  const int thread = ts::thread_index();
  const uint64_t map = uint64_t(&x);
  if (thread == 0) {
    ts::mbarrier_init(BARRIER(full, 0), 1);
    ts::fence_barrier_init();
    ts::prefetch_map(map);
    ts::tma_prefetch(map, 0, 0);
    ts::tma_prefetch(map, 64, 9);
  }
  ts::sync_block();
  /* EARLY */
  ts::wait_for_previous_kernel();
  ts::allow_next_kernel();
  if (thread == 0) {
    ts::arrive_expect_bytes(BARRIER(full, 0), 128);
    ts::tma_load(tile, map, BARRIER(full, 0), 0, 0);
  }
  ts::wait(BARRIER(full, 0), 0);
  out[thread] = reinterpret_cast<int*>(tile)[thread] + 1;
}
"""


def increment(text, device="cpu", dependent=True):
    x, out = torch.arange(32, dtype=torch.int32).view(4, 8), torch.zeros(32, dtype=torch.int32)
    params = [param("x", x, written=True), param("out", out, written=True)]
    args = [TensorMapArg("x", (4, 8), 0), PointerArg("out")]
    spec = make_spec(text, params, args, threads=32, shared={"tile": 128, "full": 8})
    return run(replace(spec, dependent=dependent), device, x, out)[1]


@pytest.mark.parametrize("dependent", [True, False])
def test_set_up_and_prefetches_may_come_before_the_wait(device, dependent):
    assert increment(KERNEL, device, dependent).tolist() == list(range(1, 33))


FAULTS = {
    "reads global memory": "reinterpret_cast<int*>(tile)[thread] = out[thread];",
    "writes global memory": "if (thread) ts::wait_for_previous_kernel(); out[thread] = 0;",
    "issues a TMA load": "ts::tma_load(tile, map, BARRIER(full, 0), 0, 0);",
    "issues a TMA store": "ts::tma_store(tile, map, 0, 0);",
    "allows the next kernel to start": "ts::allow_next_kernel();",
    "the block exits, and none of its threads has called": "return;",
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_must_not_come_before_the_wait(message):
    with pytest.raises(EmulatorError, match=f"{message} .*wait_for_previous_kernel"):
        increment(edited(KERNEL, "/* EARLY */", FAULTS[message]))
