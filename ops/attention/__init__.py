"""Importing this registers `torch.ops.tilescale.attention`, and does not import TVM."""

from torch_tilescale.ops.attention import op as _registration  # noqa: F401
from torch_tilescale.ops.attention.shapes import why_unsupported

__all__ = ["why_unsupported"]
