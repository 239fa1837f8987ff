"""How many kernels the op builds, and what a second process finds."""

import os
import subprocess
import sys

import torch

from torch_tilescale.ops.gemm import describe
from torch_tilescale.runtime.cache import PACKAGE_FOLDER

# Reports what building this GEMM took. A CUDA torch may map NVRTC itself, so the bindings count.
SCRIPT = """
import sys
import torch
from torch_tilescale.ops.gemm import describe
from torch_tilescale.runtime.executable import Executable

a, b = (torch.randint(-2, 3, (512, 512), device=sys.argv[1]).bfloat16() for _ in range(2))
assert torch.equal(torch.ops.tilescale.gemm(a, b), (a.float() @ b.float()).bfloat16())
Executable(describe(a, b)).build()
if torch.version.cuda is None and "cuda.bindings.nvrtc" not in sys.modules:
    assert "libnvrtc" not in open("/proc/self/maps").read()
print(*[name for name in ("tvm", "cuda.bindings.nvrtc") if name in sys.modules])
"""


def run_together(count, device, cache_folder):
    environment = {**os.environ, "TILESCALE_CACHE_DIR": str(cache_folder), "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, device],
            cwd=PACKAGE_FOLDER.parent,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for _ in range(count)
    ]
    outputs = [process.communicate(timeout=600) for process in processes]
    for process, (_, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors
        assert errors.count("on its emulator") == (device == "cpu")
    return [name for loaded, _ in outputs for name in loaded.split()]


def test_eight_writers_build_once_and_a_later_process_builds_nothing(device, tmp_path):
    loaded = run_together(8, device, tmp_path)
    assert "tvm" in loaded and loaded.count("cuda.bindings.nvrtc") == 1
    assert run_together(1, device, tmp_path) == []


def test_a_hundred_values_of_m_need_few_kernels():
    weight = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    rows = sorted({*range(1, 20), *(round(20 * 1.09**step) for step in range(81))})
    assert len(rows) == 100
    assert len({describe(weight.new_empty(m, 4096), weight.T).source for m in rows}) <= 6
