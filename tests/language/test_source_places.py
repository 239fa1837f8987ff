"""A kernel's source may be anywhere that Python can show it, and use any of Python's names."""

import linecache
import runpy

import pytest
import torch
from language.harness import refused

import torch_tilescale as ts
import torch_tilescale.language as T

SOURCE = '''
import torch_tilescale as ts
import torch_tilescale.language as T

@T.macro
def plus(x, step):
    return x + step

@ts.jit(
    verbose=False,
)
def eager(x, step=1):
    """A text whose second line
is not indented."""
    n = T.const("n")
    x: T.Tensor(n)
    out = T.empty(n)
    with T.Kernel(1):
        for i in T.Parallel(n):
            out[i] = plus(x[i], \\
                step)
        if step == 0:
            T.copy(x, T.alloc_shared(3, "float32"))  # here
    return out

@ts.jit(out_idx=1)
def lazy(n):
    @T.prim_func
    def main(x: T.Tensor(n), out: T.Tensor(n)):
        with T.Kernel(1):
            for i in T.Parallel(n):
                out[i] = plus(x[i], 1)  # é
    return main
'''


def check(names):
    x = torch.arange(4.0)
    assert torch.equal(names["eager"](x), x + 1) and torch.equal(names["lazy"](4)(x), x + 1)
    with refused("3"):
        names["eager"](x, 0)


@pytest.mark.parametrize(
    "data",
    [
        SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
        SOURCE.replace("    ", "\t").encode(),
        ("# coding: latin-1" + SOURCE).encode("latin-1"),
        ("from __future__ import annotations" + SOURCE).encode(),
    ],
    ids=["windows", "tabs", "latin-1", "postponed"],
)
def test_files(tmp_path, data):
    path = tmp_path / 'a "noyau" é.py'
    path.write_bytes(data)
    check(runpy.run_path(str(path)))


@pytest.mark.parametrize("name", ["<ipython-input-1-abc>", "/tmp/ipykernel_1/2.py"])
def test_a_notebook_cell_whose_source_is_only_in_memory(name, monkeypatch):
    monkeypatch.setitem(linecache.cache, name, (0, None, SOURCE.splitlines(True), name))
    names = {"__name__": "__main__"}
    exec(compile(SOURCE, name, "exec"), names)
    check(names)


def test_source_that_cannot_be_read_is_named():
    with pytest.raises(ts.ProgramError, match="source of eager cannot be read"):
        exec(compile(SOURCE, "<stdin>", "exec"), {})


class Layer:
    def __init__(self, width, step):
        self.width, self.__step = width, step

    @T.macro
    def plus(self, x):
        return x + self.__step

    @ts.jit
    def eager(self, x):
        __rows = T.const("rows")
        x: T.Tensor((__rows, self.width))
        with T.Kernel(__rows) as row:
            for i in T.Parallel(self.width):
                x[row, i] = self.plus(x[row, i])

    @ts.jit
    def lazy(self):
        @T.prim_func
        def main(x: T.Tensor((1, self.width))):
            with T.Kernel(1):
                for i in T.Parallel(self.width):
                    x[0, i] = x[0, i] + self.__step

        return main


def test_methods():
    x = torch.zeros(1, 4)
    one, ten = Layer(4, 1), Layer(4, 10)
    one.eager(x)
    ten.eager.compile(rows=1)(x)
    ten.lazy()(x)
    assert x.tolist() == [[21.0] * 4]


def test_an_annotation_may_name_a_closure():
    def make(width, dtype):
        @ts.jit
        def ones(x):
            x: T.Tensor((T.const("rows"), width), dtype)
            with T.Kernel(1):
                T.fill(x, 1)

        return ones

    for width, dtype in ((4, torch.float32), (8, torch.int32)):
        x = torch.zeros(2, width, dtype=dtype)
        make(width, dtype)(x)
        assert x.sum() == 2 * width


def test_names_that_cpp_does_not_allow(device):
    @ts.jit
    def größe(输入, float, new: T.int32, _: T.float32, __half=2):
        行, int = T.dynamic("行"), T.const("int")
        输入: T.Tensor((行, int))
        float: T.Tensor(int)
        this = T.empty((行, int))
        with T.Kernel(行) as blockIdx:
            __shared__ = T.alloc_shared(int, T.float32)
            T.copy(float, __shared__)
            for ĳ in T.Parallel(int):
                auto = 输入[blockIdx, ĳ] * __shared__[ĳ]
                this[blockIdx, ĳ] = auto * __half + new + _
        return this

    x, y = torch.randn(3, 8, device=device), torch.randn(8, device=device)
    torch.testing.assert_close(größe(x, y, 1, 0.5), 2 * x * y + 1.5)
    torch.testing.assert_close(ts.custom_op("tests::names")(größe)(x, y, 1, 0.5), 2 * x * y + 1.5)
    assert größe.compile(x, y).get_cubin()
    with pytest.raises(ts.ArgumentError, match="输入 is float64"):
        größe(x.double(), y, 1, 0.5)
