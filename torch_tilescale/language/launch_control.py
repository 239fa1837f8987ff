"""Cluster launch control: a running cluster takes over the work of one that has not started."""

import math
from collections.abc import Callable

from torch_tilescale.language.barriers import barrier_of
from torch_tilescale.language.buffers import Element
from torch_tilescale.language.builder import Annotations, current, mistake, settle
from torch_tilescale.language.maths import cast
from torch_tilescale.language.operations import Operand, region_of
from torch_tilescale.language.values import Value
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import value_of
from torch_tilescale.lowering.ir.nodes import CANCELLED_BLOCK, Region, TryCancel

_ANSWER_WORDS = 4


def _answer(result: Operand) -> Region:
    region = region_of(result)
    buffer = region.buffer
    is_row = buffer.space == "shared" and region.extents[-1] == buffer.extents[-1] == region.size
    if not is_row or (buffer.dtype, region.size) != ("uint32", _ANSWER_WORDS):
        raise mistake(
            f"The result must be a shared row of {_ANSWER_WORDS} uint32, and {buffer.name}"
            f"{region.extents} is {buffer.space} {buffer.dtype}."
        )
    return region


def clc_try_cancel(result: Operand, mbarrier: object, *, annotations: Annotations = None) -> None:
    """Asks for a cluster that has not started. The answer's 16 bytes count on `mbarrier`."""
    request = TryCancel(_answer(result), barrier_of(mbarrier), multicast=False)
    current().emit(request, settle(annotations))


def clc_try_cancel_multicast(
    result: Operand, mbarrier: object, *, annotations: Annotations = None
) -> None:
    """The same, with the answer sent to every block of the cluster."""
    request = TryCancel(_answer(result), barrier_of(mbarrier, remote=True), multicast=True)
    current().emit(request, settle(annotations))


def _cancelled_block(result: Operand) -> Value:
    region = _answer(result)
    words = (Element(region.buffer, tuple(region.element([i]))) for i in range(_ANSWER_WORDS))
    return Value(value_of(CANCELLED_BLOCK, *(word.expr for word in words)))


def clc_is_canceled(result: Operand) -> Value:
    """1 if the answer gives this cluster another's work, and otherwise 0."""
    return cast(_cancelled_block(result) >= 0, "int32")


def _first_index(axis: int) -> Callable[[Operand], Value]:
    def index(result: Operand) -> Value:
        """The index along one axis of the grid of the cancelled cluster's first block."""
        launch, block = current().kernel(), _cancelled_block(result).expr
        if axis >= len(launch.grid):
            return Value(scalar.const(0))
        # The launch has one dimension, in which clusters count along the first axis fastest.
        dims = launch.cluster_dims or (1,) * len(launch.grid)
        counts = [extent // width for extent, width in zip(launch.grid, dims, strict=True)]
        number = block // math.prod(counts[:axis], start=math.prod(dims))
        return Value((number if axis == len(counts) - 1 else number % counts[axis]) * dims[axis])

    return index


clc_get_first_ctaid_x, clc_get_first_ctaid_y, clc_get_first_ctaid_z = map(_first_index, range(3))
