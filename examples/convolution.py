"""A convolution that keeps the image's size, as a GEMM for each tap of the filter.

The image is (batch, height, width, channels), and the filter (rows, columns, channels, features).
A block computes a strip of one row. Loads outside the image give the padding's zeros.
"""

from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T


@ts.jit
def convolution(image: Any, weight: Any, pixels: int = 64, features: int = 128) -> Any:
    B, H, W, C, R, S, F = T.const("B, H, W, C, R, S, F")
    image: T.Tensor((B, H, W, C), T.bfloat16)
    weight: T.Tensor((R, S, C, F), T.bfloat16)
    out = T.empty((B, H, W, F), T.bfloat16)
    chunks = T.ceildiv(C, 64)
    with T.Kernel(T.ceildiv(F, features), T.ceildiv(W, pixels), B * H) as (f, strip, line):
        patch = T.alloc_shared((pixels, 64), T.bfloat16)
        taps = T.alloc_shared((64, features), T.bfloat16)
        acc = T.alloc_fragment((pixels, features), T.float32)
        b, y, x = line // H, line % H, strip * pixels
        T.clear(acc)
        for step in T.Pipelined(R * S * chunks):
            r, s, c = step // (S * chunks), step // chunks % S, step % chunks * 64
            T.copy(image[b, y + r - R // 2, x + s - S // 2, c], patch)
            T.copy(weight[r, s, c, f * features], taps)
            T.gemm(patch, taps, acc)
        T.copy(acc, out[b, y, x, f * features])
    return out


def inputs(batch: int, size: int, channels: int, features: int, device: str) -> list[torch.Tensor]:
    shapes = (batch, size, size, channels), (3, 3, channels, features)
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


def reference(image: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.conv2d(image.permute(0, 3, 1, 2), weight.permute(3, 2, 0, 1), padding="same")
    return out.permute(0, 2, 3, 1)
