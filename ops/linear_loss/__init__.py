"""A linear layer and its cross-entropy, a few rows at a time. Importing this registers its ops."""

from torch_tilescale.ops.linear_loss import op as _registration  # noqa: F401
from torch_tilescale.ops.linear_loss.calls import describe
from torch_tilescale.ops.linear_loss.checks import why_unsupported
from torch_tilescale.ops.linear_loss.speed import why_slow

__all__ = ["describe", "why_slow", "why_unsupported"]
