"""Declaring how tensors lie over a mesh of ranks, and copying by tile coordinates."""

import enum
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tilescale.language import operations
from torch_tilescale.language.buffers import Shape, Tensor, TensorType, Tile, dimensions
from torch_tilescale.language.builder import Builder, current, here
from torch_tilescale.language.operations import Operand, pair_of
from torch_tilescale.language.peers import get_rank
from torch_tilescale.language.shards import Shard, Sharding
from torch_tilescale.language.values import Value, plain
from torch_tilescale.language.views import are_equal
from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir.nodes import Region

_KEYS = ("block_shape", "program_id", "sharding")


class _MeshError(ProgramError, ValueError):
    pass


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise _MeshError(problem, here())


def _are_counts(sizes: object, length: int) -> bool:
    is_sized = isinstance(sizes, Sequence) and len(sizes) == length
    return is_sized and all(type(n) is int and n > 0 for n in sizes)  # type: ignore[attr-defined]


def _sharding(columns: int, rows: int, dims: Mapping[str, Any], rank: int) -> Sharding:
    splits = tuple((axis, dims[axis]) for axis in ("xy", "y", "x") if dims.get(axis) is not None)
    for axis, dim in splits:
        problem = f"The mesh's {axis} splits dimension {dim!r} of a tensor that has {rank}."
        _require(type(dim) is int and 0 <= dim < rank, problem)
    return Sharding(columns, rows, splits)


class MeshReplicationType(enum.Enum):
    NONE, ROW, COLUMN, ALL = range(4)


@dataclass(frozen=True)
class MeshShardingPolicy:
    """The dimensions that the mesh's columns (`x`), its rows (`y`) or all its ranks divide."""

    x: int | None = None
    y: int | None = None
    cross_mesh_dim: int | None = None
    replicate: MeshReplicationType = MeshReplicationType.NONE

    def __post_init__(self) -> None:
        kind, across = self.replicate, self.cross_mesh_dim is not None
        _require(isinstance(kind, MeshReplicationType), f"{kind!r} is no T.MeshReplicationType.")
        _require(not across or self.x is self.y is None, "cross_mesh_dim excludes x and y.")
        for axis, repeated in (("x", MeshReplicationType.ROW), ("y", MeshReplicationType.COLUMN)):
            splits = across or getattr(self, axis) is not None
            _require(
                kind is not repeated or not splits,
                f"{kind.name} repeats along {axis}, so {axis} cannot split.",
            )


@dataclass(frozen=True, eq=False)
class _ShardType(TensorType):
    whole: tuple[Any, ...]
    sharding: Sharding


def MeshTensor(
    shape: Shape,
    sharding_policy: MeshShardingPolicy,
    device_mesh_config: Sequence[int],
    dtype: object = "float32",
    hierarchical_dims: Sequence[int] | None = None,
    hierarchical_strides: Sequence[int] | None = None,
    hierarchical_groups: Sequence[Sequence[int]] | None = None,
) -> Any:
    """The annotation of one rank's shard of a tensor of `shape`, on a mesh of (rows, columns).

    The hierarchy is checked, and changes no address: a shard is always contiguous.
    """
    whole, policy = dimensions(shape), sharding_policy
    _require(isinstance(policy, MeshShardingPolicy), f"{policy!r} is no T.MeshShardingPolicy.")
    _require(
        _are_counts(device_mesh_config, 2),
        f"The mesh {device_mesh_config!r} must be (rows, columns).",
    )
    dims = {"x": policy.x, "y": policy.y, "xy": policy.cross_mesh_dim}
    rows, columns = device_mesh_config
    sharding = _sharding(columns, rows, dims, len(whole))
    if policy.replicate is MeshReplicationType.ALL:
        sharding = Sharding(columns, rows, ())
    if (hierarchical_dims, hierarchical_strides, hierarchical_groups) != (None, None, None):
        _check_hierarchy(
            whole, sharding, hierarchical_dims, hierarchical_strides, hierarchical_groups
        )
    shard = Tensor(sharding.shard_shape(whole), dtype)
    return _ShardType(shard.shape, shard.strides, shard.dtype, whole, sharding)


def _check_hierarchy(
    whole: Sequence[Any], sharding: Sharding, dims: Any, strides: Any, groups: Any
) -> None:
    complete = (
        dims and strides and groups and (len(strides), len(groups)) == (len(dims), len(whole))
    )
    _require(complete, "A hierarchy has a stride for each part, and a group for each dimension.")
    for dim, (first, last) in enumerate(groups):
        factors = tuple(dims[first:last])
        covers = factors and (isinstance(whole[dim], Value) or math.prod(factors) == whole[dim])
        _require(covers, f"The parts {factors} do not make up dimension {dim} of {whole}.")
        parts = math.prod(sharding.parts(axis) for axis, cut in sharding.splits if cut == dim)
        _require(
            factors[0] % parts == 0, f"{parts} ranks do not divide the outermost of {factors}."
        )


@dataclass(frozen=True)
class _Record:
    """With a `whole`, the tensor is one rank's shard, and coordinates count in the whole."""

    block_shape: tuple[int, ...]
    program_id: Any
    sharding: Sharding
    whole: tuple[Any, ...] | None


class _Mesh:
    def __init__(self, columns: int, rows: int) -> None:
        self._columns, self._rows = columns, rows
        self._records = weakref.WeakKeyDictionary[Builder, dict[Tile, _Record]]()

    def annotate_mesh_tensor_info(self, infos: Mapping[Tile, Mapping[str, Any]]) -> None:
        """Replaces all earlier records."""
        _require(isinstance(infos, Mapping), f"This takes a dict of tensors, and got {infos!r}.")
        self._records[current()] = {tile: self._record(tile, info) for tile, info in infos.items()}
        current().attrs["mesh_tensor_info"] = {t.hint: dict(info) for t, info in infos.items()}

    def _record(self, tile: Tile, info: Mapping[str, Any]) -> _Record:
        _require(isinstance(tile, Tile), f"Only a buffer has mesh information, and not {tile!r}.")
        complete = isinstance(info, Mapping) and all(key in info for key in _KEYS)
        _require(complete, f"The information on {tile.name} needs the keys {_KEYS}.")
        (block, me, dims), rank = (info[key] for key in _KEYS), len(tile.shape)
        _require(_are_counts(block, rank), f"{tile.name} needs a block_shape of {rank} counts.")
        named = isinstance(dims, Mapping) and set(dims) <= {"x", "y"}
        _require(named, f"sharding is {dims!r}; it must give a dimension for 'x' and for 'y'.")
        ranks, me = self._columns * self._rows, plain(me)
        is_rank = me is None or isinstance(me, Value) or (type(me) is int and 0 <= me < ranks)
        _require(is_rank, f"program_id is {me!r}; it must be a rank below {ranks}, or None.")
        sharding, whole = _sharding(self._columns, self._rows, dims, rank), info.get("global_shape")
        if isinstance(kind := tile.kind, _ShardType):
            declared = kind.sharding
            cuts = {axis: dim for axes, dim in declared.splits for axis in axes}
            agrees = _sharding(declared.columns, declared.rows, cuts, rank) == sharding
            _require(agrees, f"{tile.name} is a T.MeshTensor with another mesh or sharding.")
            sharding, whole = declared, kind.whole
        if whole is not None:
            whole = dimensions(whole)
            _require(len(whole) == rank, f"{tile.name} has {rank} dimensions, unlike {whole}.")
            needed = sharding.shard_shape(whole)
            # For any run-time sizes, since a call is checked against the declared shape alone.
            fits = all(map(are_equal, needed, tile.shape))
            _require(fits, f"{tile.name} has shape {tile.shape}; a shard of {whole} has {needed}.")
        return _Record(tuple(block), me, sharding, whole)

    def _find(self, tile: Any) -> _Record:
        record = self._records.get(current(), {}).get(tile) if isinstance(tile, Tile) else None
        if record is None:
            raise _MeshError(f"annotate_mesh_tensor_info has no record of {tile!r}.", here())
        return record

    def get_tile_shape(self, buffer: Tile) -> tuple[Any, ...]:
        """The shape of one rank's part."""
        record = self._find(buffer)
        return buffer.shape if record.whole else record.sharding.shard_shape(buffer.shape)

    def _side(self, operand: Any, coord: Sequence[Any] | None) -> tuple[Any, Shard | None]:
        if coord is None:
            return operand, None
        record = self._find(operand)
        block = record.block_shape
        is_coord = isinstance(coord, Sequence) and len(coord) == len(block)
        _require(is_coord, f"A tile of {operand.name} has {len(block)} coordinates, not {coord!r}.")
        origin = operand[tuple(c * n for c, n in zip(coord, block, strict=True))]
        me = get_rank() if record.program_id is None else record.program_id
        return origin, Shard(operand, record.whole, record.sharding, me) if record.whole else None

    def mesh_tensor_copy(
        self,
        src: Operand,
        dst: Operand,
        *,
        src_coord: Sequence[Any] | None = None,
        dst_coord: Sequence[Any] | None = None,
    ) -> None:
        """`T.copy`, where a coordinate times the block's shape is that side's origin."""
        (source, read), (target, written) = self._side(src, src_coord), self._side(dst, dst_coord)
        _require(not (read and written), "Only one side can be sharded, so go through a tile.")
        if src_coord is not None and dst_coord is not None:
            source = Region(source.buffer, source.indices, self._find(src).block_shape)
        source, target = pair_of(source, target)
        if read:
            read.copy(source, target, loads=True)
        elif written:
            written.copy(target, source, loads=False)
        else:
            operations.copy(source, target)


def mesh_tensor_functions(mesh_shape: Mapping[str, int]) -> dict[str, Callable[..., Any]]:
    """The functions for a mesh of `mesh_shape["x"]` columns and `mesh_shape["y"]` rows."""
    sizes = [mesh_shape.get(axis) for axis in "xy"] if isinstance(mesh_shape, Mapping) else None
    _require(_are_counts(sizes, 2), f"The mesh {mesh_shape!r} needs a count for 'x' and for 'y'.")
    mesh = _Mesh(mesh_shape["x"], mesh_shape["y"])
    names = "annotate_mesh_tensor_info", "get_tile_shape", "mesh_tensor_copy"
    return {name: getattr(mesh, name) for name in names}
