"""For several ranks: `torchrun --standalone --nproc-per-node 2 -m examples.distributed.NAME`."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist


def run(main: Callable[[str], None]) -> None:
    """On a GPU each, on shared GPUs if there are too few, or with none, on the emulator."""
    gpus, ranks = torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    if 0 < gpus < ranks:
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    dist.init_process_group("nccl" if gpus >= ranks else "gloo")
    torch.manual_seed(0)
    main("cuda" if gpus else "cpu")
    print(f"Rank {dist.get_rank()} of {dist.get_world_size()} has the right answer.")
    dist.destroy_process_group()
