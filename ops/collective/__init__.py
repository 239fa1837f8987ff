"""Products whose communication overlaps their tiles, for tensor parallelism."""

from torch_tilescale.ops.collective import op as _op  # noqa: F401
