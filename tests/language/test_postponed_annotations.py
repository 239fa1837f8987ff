from __future__ import annotations

import torch
from language.harness import assert_equal, run

import torch_tilescale.language as T


def test_annotations_see_the_names_around_the_definition(device):
    size, dtype = T.dynamic("size"), T.int32

    @T.prim_func
    def numbers(Y: T.Tensor(size, dtype), first: dtype, step: T.int8):
        with T.Kernel(size) as i:
            Y[i] = first + i * step

    y = torch.zeros(5, dtype=torch.int32)
    run(numbers, device, y, 10, -2)
    assert_equal(y, torch.arange(10, 0, -2))
