"""What the compiler makes of mesh tensors. test_ranks.py runs them in a group."""

import pytest
import torch
from language.harness import assert_equal, integers

import torch_tilescale as ts
import torch_tilescale.language as T

MESH = T.mesh_tensor_functions({"x": 2, "y": 2})
annotate, tile_shape, copy = (
    MESH[name] for name in ("annotate_mesh_tensor_info", "get_tile_shape", "mesh_tensor_copy")
)
INFO = {"block_shape": (16, 32), "program_id": None, "sharding": {"x": 1, "y": 0}}
Policy, Repeat = T.MeshShardingPolicy, T.MeshReplicationType


def _reader(coordinates, program_id=None):
    Shard = T.MeshTensor((64, 128), Policy(x=1, y=0), (2, 2))

    @T.prim_func
    def reader(X: Shard, Y: T.Tensor((32, 64))):
        annotate({X: INFO | {"program_id": program_id}})
        assert X.shape == tile_shape(X) == (32, 64)
        with T.Kernel(2, 2) as (i, j):
            tile = T.alloc_shared((16, 32), "float32")
            copy(X, tile, src_coord=coordinates(i, j, T.get_rank()))
            T.copy(tile, Y[i * 16, j * 32])

    assert reader.attrs == {"mesh_tensor_info": {"X": INFO | {"program_id": program_id}}}
    return ts.compile(reader)


@pytest.mark.parametrize(
    ("coordinates", "program_id", "is_local"),
    [
        (lambda i, j, rank: (rank // 2 * 2 + i, rank % 2 * 2 + j), None, True),
        (lambda i, j, rank: (rank // 2 * 2 + i, j), None, False),
        (lambda i, j, rank: (2 + i, j), 2, True),
        (lambda i, j, rank: (2 + i, j), 3, False),
    ],
)
def test_a_tile_that_is_proved_local_gets_a_local_copy(coordinates, program_id, is_local):
    source = _reader(coordinates, program_id).get_kernel_source()
    assert source.count("ts::peer_distance") == (0 if is_local else 1)


def test_the_group_must_be_the_mesh(device):
    with pytest.raises(ts.ArgumentError, match="has a mesh of 4, and its group has 1"):
        _reader(lambda i, j, rank: (i, j), 0)(*torch.zeros(2, 32, 64, device=device))


def test_without_a_global_shape_coordinates_only_scale(device):
    @T.prim_func
    def swap(X: T.Tensor((33, 64)), Y: T.Tensor((33, 64))):
        annotate({X: INFO, Y: INFO})
        assert tile_shape(X) == (17, 32)
        with T.Kernel(3, 2) as (i, j):
            copy(X, Y, src_coord=(i, j), dst_coord=(i, 1 - j))

    x = integers(33, 64).to(device)
    assert_equal(ts.compile(swap, out_idx=1)(x), x.roll(32, 1))


@pytest.mark.parametrize(
    ("policy", "shape"),
    [
        (Policy(x=0, y=1), (25, 32)),
        (Policy(cross_mesh_dim=0), (13, 64)),
        (Policy(y=0, replicate=Repeat.ROW), (50, 64)),
        (Policy(x=1, replicate=Repeat.ALL), (100, 64)),
    ],
)
def test_a_mesh_tensor_is_one_shard(policy, shape):
    assert T.MeshTensor((100, 64), policy, (2, 4)).shape == shape


def test_a_shard_of_a_run_time_size_must_be_declared_as_one():
    M, S = T.dynamic("M, S")

    def trace(rows, whole_rows, columns=64, **info):
        @T.prim_func
        def kernel(whole: T.Tensor((M, 128)), X: T.Tensor((rows, columns))):
            annotate({X: INFO | {"global_shape": (whole_rows, 128), **info}})
            with T.Kernel(1):
                X[0, 0] = 1

        return kernel.attrs

    assert trace(T.ceildiv(M, 2), M) and trace(S, 2 * S)
    assert trace(T.ceildiv(M, 4), M, 128, sharding={"x": 0, "y": 0})
    for rows in (S, 32):
        with pytest.raises(ValueError, match="a shard of"):
            trace(rows, M)


def _traced(body):
    @T.prim_func
    def kernel(X: T.Tensor((32, 64))):
        with T.Kernel(1):
            body(X)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Policy(x=0, cross_mesh_dim=1), "excludes x and y"),
        (lambda: Policy(x=0, replicate=Repeat.ROW), "x cannot split"),
        (lambda: T.MeshTensor((8, 8), Policy(y=2), (2, 2)), "splits dimension 2"),
        (
            lambda: T.MeshTensor((96,), Policy(x=0), (1, 2), "float32", (3, 32), (32, 1), [(0, 2)]),
            "do not divide the outermost",
        ),
        (lambda: T.mesh_tensor_functions({"x": 2}), "needs a count"),
        (lambda: _traced(lambda X: annotate({X: {"block_shape": (8, 8)}})), "needs the keys"),
        (lambda: _traced(lambda X: annotate({X: INFO | {"program_id": 4}})), "a rank below 4"),
        (lambda: _traced(lambda X: annotate({X: INFO | {"global_shape": (32, 64)}})), "a shard of"),
        (lambda: _traced(lambda X: copy(X, X, src_coord=(0, 0))), "no record"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
