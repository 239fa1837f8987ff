import pytest
import torch

import torch_tilescale
import torch_tilescale.language as T
from examples import matmul
from torch_tilescale import ArgumentError


@torch_tilescale.jit(out_idx=[1, -1])
def scaled(width):
    rows = T.dynamic("rows")

    @T.prim_func
    def scale(
        x: T.Tensor((rows, width), T.float32),
        same: T.Tensor((rows, width), T.float32),
        factor: T.float32,
        out: T.Tensor((rows, width), T.float32),
    ):
        with T.Kernel(T.ceildiv(rows, 8)) as block:
            tile = T.alloc_shared((8, width), T.float32)
            T.copy(x[block * 8, 0], tile)
            T.copy(tile, same[block * 8, 0])
            for i, j in T.Parallel(8, width):
                out[block * 8 + i, j] = tile[i, j] * factor

    return scale


def test_jit_keeps_a_kernel_for_its_arguments_and_allocates_outputs(device):
    assert scaled(64) is scaled(64) is not scaled(32)
    for rows in (0, 5, 43):
        x = torch.randn(rows, 64, device=device)
        same, out = scaled(64)(x, 0.5)
        assert torch.equal(same, x) and torch.equal(out, x / 2)


def test_a_misaligned_tensor_gets_a_kernel_of_its_own(device):
    x = torch.randn(20 * 64 + 1, device=device)[1:].view(20, 64)
    assert torch.equal(scaled(64)(x, 2.0)[1], x * 2)
    assert torch.equal(scaled(64)(x.clone(), 2.0)[1], x * 2)


def test_programs_that_differ_only_in_a_closure_do_not_share_a_kernel():
    def program(addend):
        @T.prim_func
        def add(x: T.Tensor(8, T.float32)):
            with T.Kernel(1):
                for i in T.Parallel(8):
                    x[i] = x[i] + addend

        return add

    x = torch.zeros(8)
    for addend in (1.0, 1.5):
        torch_tilescale.compile(program(addend))(x)
    assert torch.equal(x, torch.full((8,), 2.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out_idx": 3}, "out_idx has 3; it must name tensors among 3"),
        ({"autotune": -1}, "autotune is -1"),
        ({"schedule": "fast"}, "must be a T.WSSchedule"),
        ({"pass_configs": {"tl.unknown": True}}, "has the key 'tl.unknown'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        torch_tilescale.compile(matmul.program(64, 64, 64), **options)


def test_bad_calls_are_refused():
    with pytest.raises(ArgumentError, match="marked @T"):
        torch_tilescale.compile(print)
    with pytest.raises(ArgumentError, match="given 1 arguments; it takes 2: x, factor"):
        scaled(64)(torch.zeros(8, 64))
    with pytest.raises(ArgumentError, match="x"):
        scaled(64)(torch.zeros(8, 32), 1.0)


@pytest.mark.gpu
def test_a_tile_program_follows_the_stream_and_replays_in_a_cuda_graph():
    kernel = torch_tilescale.compile(matmul.program(1024, 1024, 1024), out_idx=-1)
    x, w = matmul.inputs(1024, 1024, 1024, "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10_000_000)
        out = kernel(x.normal_(), w)
    stream.synchronize()
    torch.testing.assert_close(out, x @ w.T, atol=0.5, rtol=1e-2)
    with torch.cuda.graph(graph):
        out = kernel(x, w)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, x @ w.T, atol=0.5, rtol=1e-2)
