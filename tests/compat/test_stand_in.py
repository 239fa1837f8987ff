"""`python -m torch_tilescale run`, and TileLang's submodules."""

import importlib
import subprocess
import sys

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.__main__ import main
from torch_tilescale.compat import modules

PROGRAM = """
import os, subprocess, sys
import tilelang
import tilelang.language as T
import tilelang.testing
import torch
from tilelang.autotuner import *
from tilelang.carver.template import MatmulTemplate
from tilelang.language.fp8 import determine_fp8_type
from tvm import DataType, tirx
import neighbour

os.chdir("/")

@autotune(configs=[{"shift": 4}], warmup=0, rep=0)
@tilelang.jit
def high(x, shift=None):
    n = T.const("n")
    x: T.Tensor[[n], T.uint8]
    out = T.empty(n, T.int8)
    with T.Kernel(1):
        for i in T.Parallel(n):
            out[i] = tirx.reinterpret(T.int8, x[i]) >> tirx.const(shift, T.int8)
    return out

print(high(torch.tensor([0x70, 0xF0], dtype=torch.uint8)).tolist())
print(__name__, sys.argv[1:], neighbour.VALUE, DataType(determine_fp8_type()).bits)
print(subprocess.run([sys.executable, "-c", "import tilelang"], env={}, stderr=-3).returncode)
for use in (MatmulTemplate, lambda: tirx.Let, lambda: __import__("tilelang.tools")):
    try:
        use()
    except Exception as error:
        print(error)
tilelang.disable_cache()
from torch_tilescale.runtime.cache import cache_folder
print(cache_folder().is_relative_to(os.environ["TILESCALE_CACHE_DIR"]))
sys.exit(7)
"""


def test_a_program_runs_unchanged_even_beside_a_real_tilelang(tmp_path, pytestconfig):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").write_text("import tilelang\nVALUE = tilelang.cdiv(7, 2)")
    (tmp_path / "tilelang.py").write_text("raise SystemExit('the real one')")
    done = subprocess.run(
        [sys.executable, "-m", "torch_tilescale", "run", tmp_path / "program.py", "--help", "-x"],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 7, done.stderr
    assert done.stdout.splitlines() == [
        "[7, -1]",
        "__main__ ['--help', '-x'] 4 8",
        "1",
        "TileScale has nothing that stands for tilelang.carver.template.MatmulTemplate.",
        "TileScale has nothing that stands for tvm.tirx.Let.",
        "TileScale has nothing that stands for tilelang.tools.",
        "False",
    ]


def test_a_missing_program_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["run", "absent.py"])
    assert "absent.py is not a file" in capsys.readouterr().err


@pytest.mark.parametrize("submodule", [name for name in modules.NAMES if name])
def test_every_listed_name_resolves_under_our_own_name(submodule):
    module = importlib.import_module(f"torch_tilescale.{submodule}")
    assert all(callable(getattr(module, name)) for name in module.__all__)
    with pytest.raises(AttributeError, match=f"{submodule}' has no attribute 'absent'"):
        _ = module.absent


def test_utilities():
    assert [ts.math.next_power_of_2(n) for n in (0, 1, 2, 3, 64, 65)] == [1, 1, 2, 4, 64, 128]
    assert [ts.cdiv(n, 4) for n in (0, 4, 5)] == [0, 1, 2]
    assert ts.carver.arch.driver.get_num_sms() > 0
    assert ts.language.fp8.determine_fp8_type("e5m2") == "float8_e5m2"
    assert ts.testing.requires_cuda_compute_version_lt(1).args == (True,)
    assert ts.testing.requires_package("torch").args == (False,)
    assert "tilelang" not in sys.modules


def test_tvms_form_of_a_call_and_a_type_that_is_only_mentioned():
    @ts.jit
    def halves(x, dtype):
        x: T.Tensor(2, dtype)
        with T.Kernel(1, threads=1):
            T.import_source("__device__ void set(float* x) { *x = 3; }")
            T.import_source("__device__ float halve(float x) { return x / 2; }")
            T.call_extern("set", T.access_ptr(x[0], "w"), dtype=dtype)
            x[1] = T.call_extern("halve", x[0], dtype=dtype)

    halves(x := torch.zeros(2), T.float32)
    assert x.tolist() == [3.0, 1.5]
    with pytest.raises(ts.ProgramError, match="no element type 'int4'"):
        halves(x, T.int4)
