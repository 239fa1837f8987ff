"""Importing this registers the row ops, and does not import TVM."""

from torch_tilescale.ops.reduction.op import describe, why_unsupported

__all__ = ["describe", "why_unsupported"]
