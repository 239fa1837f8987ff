"""What a TileLang program gets for `tvm`: the few builders that it mixes with `T.*` values.

The real TVM is in the same process, as this compiler's own tool, and its nodes are not such values.
"""

from types import SimpleNamespace
from typing import Any

import torch_tilescale.language as T
from torch_tilescale.language.values import Value


class _Names(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"TileScale has nothing that stands for {self.__name__}.{name}.")


def _const(value: float, dtype: object = None) -> Any:
    return value if dtype is None else T.cast(value, dtype)


tirx = _Names(
    __name__="tvm.tirx",
    Cast=T.Cast,
    Max=T.max,
    Min=T.min,
    PrimExpr=Value,
    Select=T.if_then_else,
    const=_const,
    if_then_else=T.if_then_else,
    reinterpret=T.reinterpret,
)
DataType = T.dtype
tvm = _Names(__name__="tvm", DataType=DataType, tir=tirx, tirx=tirx)
