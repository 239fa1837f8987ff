import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import cuda.bindings
import pytest

from torch_tilescale.runtime import nvrtc
from torch_tilescale.runtime.errors import BuildError


def kernel(body, name="example", bounds="384, 1"):
    return f"""#include "tilescale.cuh"
extern "C" __global__ void __launch_bounds__({bounds}) {name}(float* x) {{ {body} }}"""


ROLES = """
if (ts::warp_index() < 4) { ts::shrink_registers<40>(); }
else { ts::grow_registers<232>(); x[ts::thread_index()] = 1; }
"""

# 1,024 threads leave 64 registers each, and all 100 values are live across the barrier.
SPILLS = """
float v[100];
_Pragma("unroll") for (int i = 0; i < 100; ++i) v[i] = ((volatile float*)x)[i];
ts::sync_block();
_Pragma("unroll") for (int i = 0; i < 100; ++i) ((volatile float*)x)[i] = v[99 - i];
"""

# The accumulator is read before its wait.
SERIALIZED = """
float d[4] = {x[0], x[1], x[2], x[3]};
ts::wgmma_fence();
asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
             : TS_ACC4(d, 0) : "l"(*(uint64_t*)x));
ts::wgmma_commit();
x[0] = d[0];
"""


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(
        logging.getLogger(nvrtc.__name__), "warning", lambda text, *a: messages.append(text % a)
    )
    return messages


def test_a_clean_kernel(warnings):
    cubin = nvrtc.compile_cubin(kernel(ROLES), "sm_90a")
    assert cubin.binary.startswith(b"\x7fELF")
    assert (cubin.registers, cubin.spill_bytes, cubin.notices, warnings) == (168, 0, (), [])


def test_spills_are_counted_and_logged(warnings):
    cubin = nvrtc.compile_cubin(kernel(SPILLS, bounds="1024, 1"), "sm_90a")
    assert cubin.spill_bytes > 0
    assert warnings == [f"Kernel example may be slow: it spills {cubin.spill_bytes} bytes."]


def test_notices_are_kept_and_logged(warnings):
    cubin = nvrtc.compile_cubin(kernel(SERIALIZED), "sm_90a")
    assert cubin.notices and all("(C75" in notice for notice in cubin.notices)
    assert warnings == [f"Kernel example may be slow: {notice}" for notice in cubin.notices]


def test_ignored_register_budgets_are_an_error():
    with pytest.raises(BuildError, match=r"ignored the register budgets of example.*C7508"):
        nvrtc.compile_cubin(kernel(ROLES, bounds="384"), "sm_90a")


def test_a_compile_error_carries_the_log():
    with pytest.raises(BuildError, match='identifier "missing" is undefined'):
        nvrtc.compile_cubin(kernel("missing();"), "sm_90a")


def test_parallel_builds_keep_their_own_results():
    names = [f"kernel_{number}" for number in range(6)]
    with ThreadPoolExecutor(3) as pool:
        cubins = list(pool.map(lambda n: nvrtc.compile_cubin(kernel(ROLES, n), "sm_90a"), names))
    for name, cubin in zip(names, cubins, strict=True):
        assert [other for other in names if other in cubin.log] == [name]
        assert f".text.{name}".encode() in cubin.binary


def test_only_a_cache_miss_needs_nvrtc(monkeypatch):
    built = nvrtc.cached_cubin(kernel(ROLES), "sm_90a")
    monkeypatch.delattr(cuda.bindings, "nvrtc", raising=False)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert nvrtc.cached_cubin(kernel(ROLES), "sm_90a") == built
    with pytest.raises(BuildError, match=r"^TileScale needs NVRTC.*pip install [^\n]*$"):
        nvrtc.cached_cubin(kernel(ROLES, "never_built"), "sm_90a")
