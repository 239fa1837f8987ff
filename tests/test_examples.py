"""Every example against torch in float64: on the emulator at sizes with edges, on a GPU at more."""

import importlib
import pathlib

import pytest
import torch

import torch_tilescale as ts
from torch_tilescale.runtime.nvrtc import cached_cubin

FOLDER = pathlib.Path(__file__).parents[1] / "examples"
BF16, FLOAT32, EXACT = 2**-7, 1e-5, 0
# Each has its small sizes, its large ones, its options, and its error as a share of the norm.
CASES = [
    ("matmul", (130, 200, 72), (4096, 4000, 4096), {}, BF16),
    ("written_schedule", (130, 264, 328), (4096, 4000, 4096), {}, BF16),
    ("split_k", (24, 136, 600), (128, 1024, 16384), {}, FLOAT32),
    ("shared_operand", (130, 136, 72), (2048, 2048, 2048), {}, BF16),
    ("chained", (130, 200, 64), (4096, 1024, 128), {}, BF16),
    ("dequantize", (130, 40, 96), (2048, 2048, 2048), {}, BF16),
    ("int4_matmul", (130, 40, 256), (4096, 256, 4096), {}, BF16),
    ("convolution", (1, 5, 72, 24), (8, 112, 128, 256), {}, BF16),
    ("flash_attention", (1, 2, 200, 128), (2, 8, 2000, 128), {}, BF16),
    ("flash_attention", (1, 1, 300, 64), (2, 8, 2048, 128), {"causal": True}, BF16),
    ("block_sparse_attention", (1, 384, 64, 2), (8, 4096, 128, 8), {}, BF16),
    ("mla_decode", (2, 16, 150), (16, 128, 4096), {}, BF16),
    ("linear_attention", (1, 150, 128), (16, 2048, 128), {}, BF16),
    ("top_k", (20, 60), (4096, 256), {}, EXACT),
    ("cluster_softmax", (2, 5000), (512, 50257), {}, FLOAT32),
]


@pytest.mark.parametrize(("name", "small", "large", "options", "tolerance"), CASES)
def test_an_example_matches_torch(device, name, small, large, options, tolerance):
    example, sizes = (
        importlib.import_module(f"examples.{name}"),
        small if device == "cpu" else large,
    )
    inputs = example.inputs(*sizes, device)
    kernel = getattr(example, name, None) or ts.compile(example.program(*sizes), out_idx=-1)
    actual = kernel(*inputs, **options)
    exact = (x.double() if x.is_floating_point() else x for x in inputs)
    expected = example.reference(*exact, **options)
    pairs = [(actual, expected)] if torch.is_tensor(actual) else zip(actual, expected, strict=True)
    for got, wanted in pairs:
        assert got.shape == wanted.shape
        errors = (got.double() - wanted).norm(dim=-1)
        assert (errors <= tolerance * wanted.double().norm(dim=-1)).all()


@pytest.mark.parametrize("name", ["int4_matmul", "mla_decode", "linear_attention"])
def test_an_example_builds_with_no_spill_and_no_serialized_gemm(name):
    example = importlib.import_module(f"examples.{name}")
    (sizes,) = (small for case, small, *_ in CASES if case == name)
    source = getattr(example, name).get_kernel_source(*example.inputs(*sizes, "cpu"))
    cubin = cached_cubin(source, "sm_90a")
    assert (cubin.spill_bytes, cubin.notices) == (0, ())


def test_every_example_is_run_and_listed():
    names = {path.stem for path in FOLDER.glob("[a-z]*.py")}
    assert names - {name for name, *_ in CASES} == {"online_softmax", "trace"}
    assert [name for name in names if f"{name}.py" not in (FOLDER / "README.md").read_text()] == []
