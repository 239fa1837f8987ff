"""Products of float32, rounded to TF32. Importing this registers `torch.ops.tilescale.tf32_gemm`,
and does not import TVM."""

from torch_tilescale.ops.tf32_gemm import op as _registration  # noqa: F401
