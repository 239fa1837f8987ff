"""Reports that name the tile program's line, dumps of the IR, and line information."""

import importlib.util
import inspect
import linecache
import re

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from examples import matmul
from torch_tilescale.lowering.errors import Location
from torch_tilescale.lowering.source_lines import with_line_directives
from torch_tilescale.runtime.emulator import EmulatorDeadlock, EmulatorError
from torch_tilescale.runtime.nvrtc import compile_cubin


def report(program, *args, error=EmulatorError):
    """The message, every line of which that names a place names one that ends in `# here`."""
    with pytest.raises(error) as caught:
        ts.compile(program)(*args)
    places = re.findall(r'File "(.*)", line (\d+)', str(caught.value))
    lines = [linecache.getline(file, int(line)).rstrip() for file, line in places]
    assert lines and all(line.endswith("# here") for line in lines), str(caught.value)
    return str(caught.value)


@T.prim_func
def lookup(Where: T.Tensor(4, T.int32), Y: T.Tensor(16)):
    with T.Kernel(1):
        table, own = T.alloc_shared((8, 16), T.float32), T.alloc_local(4, T.float32)
        T.fill(table, 1)
        T.fill(own, 2)
        for i in T.Parallel(8):
            Y[i] = table[i, Where[0]] if Where[0] != 99 else 0  # here
        own[Where[1]] = 3  # here
        if table[Where[2], 0] > 0:  # here
            T.copy(table[Where[3] : Where[3] + 2, :8], table[:2, 8:])  # here


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ([16, 0, 0, 0], "index 16 is outside table, whose dimension 1 has 16 elements.*Y.i. ="),
        ([99, -1, 0, 0], "index -1 is outside own, whose dimension 0 has 4 elements.*= 3"),
        ([0, 0, 8, 0], "index 8 is outside table.*if table"),
        ([0, 0, 0, 7], "index 7:9 is outside table.*T.copy"),
    ],
)
def test_an_index_outside_an_on_chip_buffer(where, message):
    found = report(lookup, torch.tensor(where, dtype=torch.int32), torch.zeros(16))
    assert re.search(message, found, re.DOTALL), found
    assert "check_index" not in ts.compile(lookup).get_kernel_source()


def test_a_read_of_unwritten_shared_memory(monkeypatch):
    @T.prim_func
    def short(Y: T.Tensor(8, T.float16)):
        with T.Kernel(1):
            tile = T.alloc_shared(8, T.float16)
            T.fill(tile[:7], 1)
            for i in T.Parallel(8):
                Y[i] = tile[i]  # here

    y = torch.zeros(8).half()
    assert "reads tile (byte 14), which nothing has written" in report(short, y)
    monkeypatch.setenv("TILESCALE_EMULATOR_UNWRITTEN", "1")
    ts.compile(short)(y)
    assert y.isnan().tolist() == [False] * 7 + [True]


def test_a_product_of_unwritten_shared_memory():
    @T.prim_func
    def half_loaded(X: T.Tensor((64, 64), T.float16), Y: T.Tensor((64, 64))):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            T.copy(X[:32, :], tile[:32, :])
            T.gemm(tile, tile, acc, clear_accum=True)  # here
            T.copy(acc, Y)

    found = report(half_loaded, torch.ones(64, 64).half(), torch.zeros(64, 64))
    assert re.search(r"a wgmma reads tile \(byte \d+\), which nothing has written", found)


def test_a_deadlock():
    @T.prim_func
    def stuck(Y: T.Tensor(1)):
        with T.Kernel(1):
            ready = T.alloc_barrier(129)
            T.mbarrier_arrive(ready)
            T.mbarrier_wait_parity(ready, 0)  # here
            Y[0] = 1

    assert "lacks 1 of 129 arrivals" in report(stuck, torch.zeros(1), error=EmulatorDeadlock)


def test_a_moved_program_reports_its_new_line_and_keeps_its_text(tmp_path):
    sources = []
    for shift in (0, 7):
        path = tmp_path / f"moved{shift}.py"
        path.write_text("import torch_tilescale.language as T\n" + "\n" * shift + _divides_source())
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        found = report(module.divides, torch.zeros(2, dtype=torch.int32))
        assert f'"{path}", line {5 + shift}' in found
        sources.append(ts.compile(module.divides).get_kernel_source())
    assert sources[0] == sources[1]


def _divides_source():
    return inspect.cleandoc("""
        @T.prim_func
        def divides(X: T.Tensor(2, T.int32)):
            with T.Kernel(1):
                X[1] = 7 // X[0]  # here
        """)


def test_the_ir_is_dumped_after_each_pass_even_from_a_warm_cache(tmp_path, monkeypatch):
    plain = ts.compile(matmul.program(128, 192, 64))
    monkeypatch.setenv("TILESCALE_DUMP_IR", str(tmp_path))
    ts.compile(matmul.program(128, 192, 64))
    dumped = {re.sub(r"^\d+-", "", p.name): p.read_text() for p in tmp_path.rglob("*.*")}
    assert "gemm(" in dumped["traced.txt"]
    assert "of acc: [" in dumped["infer_layouts.txt"]
    assert "wgmma_wait" in dumped["synchronize.txt"]
    assert dumped["kernel.cu"] == plain.get_kernel_source()


def test_line_information_survives_any_path():
    text = 'extern "C" __global__ void k(int* x) {\n*x = 1;\n}\n'
    lines = ((1, Location('/é "odd\\ folder/k.py', 7, "k")),)
    assert b"k.py" in compile_cubin(with_line_directives(text, lines), "sm_90a").binary


def test_the_cubin_names_the_python_file_only_on_request(monkeypatch):
    def cubin():
        return ts.compile(matmul.program(128, 192, 64)).get_cubin()

    assert b"matmul.py" not in cubin()
    monkeypatch.setenv("TILESCALE_LINE_INFO", "1")
    assert b"matmul.py" in cubin() and b".debug_line" in cubin()
