"""Symmetric tensors, and users' kernels that reach peers, under torch.compile."""

import io

import pytest
import torch
from distributed import peer_programs as programs
from language.harness import assert_equal, integers
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale import distributed


@pytest.fixture
def allocator(device):
    torch.compiler.reset()
    yield (made := ts.get_allocator(1 << 20, device, group=distributed.loopback(2)))
    made.close()


def _zeros(allocator, size, dtype="float32"):
    return ts.tensor(size, dtype, allocator=allocator).zero_()


@ts.custom_op("peer_tests::send_twice")
def send_twice(x, first, second):
    x: T.Tensor(64)
    first: T.Tensor(64)
    second: T.Tensor(64)
    with T.Kernel(1):
        T.copy(x, first, dst_pe=programs.next_rank())
        T.copy(x, second, dst_pe=programs.next_rank())


def test_an_op_writes_two_tensors_of_one_heap_in_place(allocator):
    def model(x, first, second):
        send_twice(x + 1, first, second)

    x, first, second = integers(64).to(allocator.device), *(_zeros(allocator, 64) for _ in "12")
    torch.compile(model, backend="tilescale", fullgraph=True)(x, first, second)
    assert_equal(torch.stack([first, second]), (x + 1).expand(2, -1))


def test_saving_a_tensor_leaves_out_the_heap(allocator):
    tensors = _zeros(allocator, 4).fill_(3), _zeros(allocator, 4, "int32"), _zeros(allocator, 0)
    torch.save(tensors, file := io.BytesIO())
    assert file.tell() < 8192
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert all(map(torch.equal, loaded, tensors))


_ON_FLAGS = {
    "barrier": (lambda flags: T.barrier_blocks(flags), 2),
    "wait": (lambda flags: T.wait_ge(flags[0], 0), 2),
    "signal": (lambda flags: T.st(flags[0], 0, sem="release", dst_pe=1), 2),
    "store": (lambda flags: T.st(flags[0], 0, dst_pe=1), 1),
    "wait_within_a_gpu": (lambda flags: T.wait_ge(flags[0], 0, scope="gpu"), 1),
}


def _graphs_around(action, flags):
    def model(x, flags):
        before = x + 1
        action(flags)
        return before, x + 2

    x, counter = torch.zeros(4, device=flags.device), CompileCounter()
    results = torch.compile(model, backend=counter)(x, flags)
    assert [result[0] for result in results] == [1, 2]
    return counter.frame_count


@pytest.mark.parametrize("name", _ON_FLAGS)
def test_a_graph_ends_at_an_op_that_orders_the_ranks(allocator, name):
    """Within one graph, both reads of `x` could come before a wait for the peer that writes it."""
    action, graphs = _ON_FLAGS[name]

    @T.prim_func
    def kernel(flags: T.Tensor(3, "int32")):
        with T.Kernel(1):
            action(flags)
            flags[2] = 7

    op, flags = ts.custom_op(f"peer_tests::{name}")(kernel), _zeros(allocator, 3, "int32")
    assert _graphs_around(op, flags) == graphs and flags[2] == 7
    assert op(flags.to("meta")) is None
    if graphs > 1:
        with pytest.raises(torch._dynamo.exc.Unsupported, match="cannot be in a graph"):
            torch.compile(lambda flags: op(flags), backend="eager", fullgraph=True)(flags)


def test_a_graph_ends_at_the_hosts_barrier_and_signals(allocator):
    for action in (
        lambda flag: allocator.barrier(),
        lambda flag: distributed.set_signal(flag, 1),
        lambda flag: distributed.wait_eq(flag, 0),
    ):
        torch.compiler.reset()
        flag = _zeros(allocator, 1, "int32")
        assert _graphs_around(action, flag) == 2
        for mode in ("real", "fake"):
            with pytest.raises(ts.ArgumentError, match="cannot be in a graph"):
                make_fx(action, tracing_mode=mode)(flag)


def test_export_does_not_drop_a_barrier(allocator):
    class Model(torch.nn.Module):
        def forward(self, x):
            allocator.barrier()
            return x + 1

    with pytest.raises(ts.ArgumentError, match="cannot be in a graph"):
        torch.export.export(Model(), (torch.ones(4),))


def test_a_loopbacks_peers_are_known_to_be_aliases(allocator):
    own, peers = ts.tensor(4, "float32", allocator=allocator, return_peers=True)
    compiled = torch.compile(lambda a, b: (a.add_(1), b * 2)[1], backend="aot_eager")
    assert compiled(own.zero_(), peers).tolist() == [2] * 4


def test_a_wait_does_not_count_as_a_write(allocator):
    flag = _zeros(allocator, 1, "int32").fill_(1)
    before = flag._version
    ts.compile(programs.waiter())(flag, 1)
    assert flag._version == before


def test_an_op_that_compiles_at_its_calls_takes_no_compile_once():
    with pytest.raises(ts.ArgumentError, match="takes no compile_once"):

        @ts.custom_op("peer_tests::once", compile_once=True)
        def clear(x):
            x: T.Tensor(T.const("n"))
            with T.Kernel(1):
                T.clear(x)
