"""Products in fp8, with scales. Importing this registers `torch.ops.tilescale.scaled_gemm`, and
does not import TVM."""

from torch_tilescale.ops.scaled_gemm import op as _registration  # noqa: F401
