"""One product for each group, as for experts. Importing this registers
`torch.ops.tilescale.grouped_gemm`, and does not import TVM."""

from torch_tilescale.ops.grouped_gemm import op as _registration  # noqa: F401
