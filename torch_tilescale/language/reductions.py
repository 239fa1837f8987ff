"""Reductions and scans: along a tile, and across a cluster."""

import math
from collections.abc import Sequence
from typing import Any, Literal, cast

from torch_tilescale.language.buffers import Element, Slice, Tile
from torch_tilescale.language.builder import Annotations, current, mistake, settle
from torch_tilescale.language.operations import Operand, pair_of, region_of
from torch_tilescale.lowering.ir.nodes import ClusterReduce, Operator, Reduce, Region, Scan

_OPERATORS = ("sum", "max", "min")


def _buffer_dim(tile: Region, dim: object) -> int:
    """A slice's own dimensions are those that were sliced."""
    dims = tile.sliced if isinstance(tile, Slice) else range(len(tile.extents))
    if type(dim) is not int or not -len(dims) <= dim < len(dims):
        raise mistake(f"dim is {dim!r}, and this tile has {len(dims)} dimensions.")
    return dims[dim]


def _operator(name: str, nan_propagate: object) -> Operator:
    return cast(Operator, f"{name}_or_nan" if nan_propagate and name != "sum" else name)


def _scan(operator: Literal["sum", "max"]) -> Any:
    def scan(
        src: Operand,
        dst: Operand | None = None,
        dim: int = 0,
        reverse: bool = False,
        *,
        annotations: Annotations = None,
    ) -> None:
        """An inclusive scan along `dim`, in place if there is no `dst`."""
        source, result = pair_of(src, src if dst is None else dst)
        tile = result if isinstance(src, Element) else source
        dim = _buffer_dim(tile, dim)
        before = sum(extent != 1 for extent in tile.extents[:dim])
        along = None if tile.extents[dim] == 1 else before
        current().emit(Scan(source, result, operator, along, bool(reverse)), settle(annotations))

    return scan


cumsum, cummax = _scan("sum"), _scan("max")


def _reduction(name: str, absolute: bool = False) -> Any:
    def reduce(
        buffer: Operand,
        out: Operand,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        *,
        annotations: Annotations = None,
    ) -> None:
        """Combines a tile along `dim` into `out`, and unless `clear`, with its contents.

        All lines share one barrier, whatever `batch` is.
        """
        settings = settle(annotations, clear=clear, batch=batch, nan_propagate=nan_propagate)
        if type(settings["batch"]) is not int or settings["batch"] < 1:
            raise mistake(f"batch is {settings['batch']!r}; it must be a positive constant.")
        src, operator = region_of(buffer), _operator(name, settings["nan_propagate"])
        along, overwrite = _buffer_dim(src, dim), bool(settings["clear"])
        current().emit(Reduce(src, region_of(out), operator, along, overwrite, absolute), settings)

    return reduce


reduce_sum, reduce_max, reduce_min = map(_reduction, _OPERATORS)
reduce_abssum, reduce_absmax = _reduction("sum", absolute=True), _reduction("max", absolute=True)


def cluster_reduce(
    fragment: Tile | Sequence[Tile],
    op: str | Sequence[str] = "sum",
    *,
    nan_propagate: bool = False,
    annotations: Annotations = None,
) -> None:
    """Combines a fragment, in place, with those of the cluster's other blocks, in rank order.

    Several fragments share one exchange, and `op` may then give an operator for each.
    """
    tiles = list(fragment) if isinstance(fragment, (list, tuple)) else [fragment]
    names = list(op) if isinstance(op, (list, tuple)) else [op] * len(tiles)
    if len(names) != len(tiles) or not all(name in _OPERATORS for name in names):
        raise mistake(f"op is {op!r}; it must be one of {_OPERATORS}, or one for each fragment.")
    buffers = []
    for tile in tiles:
        if not isinstance(tile, Tile) or tile.buffer.space != "fragment":
            raise mistake(f"T.cluster_reduce takes whole fragments, and was given {tile!r}.")
        if tile.dtype == "bool" or tile.buffer.element_bytes > 4:
            raise mistake(
                f"T.cluster_reduce takes numbers of up to 32 bits, and {tile.name} is {tile.dtype}."
            )
        buffers.append(tile.buffer)
    if not buffers or len(set(buffers)) < len(buffers):
        raise mistake("T.cluster_reduce takes at least one fragment, and each only once.")
    settings = settle(annotations, nan_propagate=nan_propagate)
    operators = tuple(_operator(str(name), settings["nan_propagate"]) for name in names)
    if math.prod(current().kernel().cluster_dims) > 1:
        current().emit(ClusterReduce(tuple(buffers), operators), settings)
