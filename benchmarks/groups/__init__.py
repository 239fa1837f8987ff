"""One module a group. Each has `CASES`, and is imported only by the process that runs it."""

import torch

import torch_tilescale  # noqa: F401  # Registers the ops and the backend for every group.

torch.manual_seed(0)
