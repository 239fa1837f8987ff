"""Copies between a tensor and a fragment, wherever the tile lies and however the rows start."""

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T

ROWS, COLUMNS = 4, 512


def through_a_fragment(dtype, held):
    m, n, pitch = T.dynamic("m, n, pitch")
    matrix = T.StridedTensor((m, n), (pitch, 1), dtype)

    @T.prim_func
    def kernel(X: matrix, left: T.int32, Tile: T.Tensor((ROWS, COLUMNS), held), Y: matrix):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((ROWS, COLUMNS), held)
            layout = T.Fragment(
                tile.shape, lambda i, j: (i * 32 + j // 8 % 32, j // 256 * 8 + j % 8)
            )
            T.annotate_layout({tile: layout})
            T.copy(X[0, left], tile)
            T.copy(tile, Tile)
            T.copy(tile, Y[0, left])

    return ts.compile(kernel)


@pytest.mark.parametrize(
    ("dtype", "held"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float16), (torch.int32, torch.int32)],
)
@pytest.mark.parametrize("pitch", [616, 611])
def test_what_lies_outside_a_row_is_zero_and_stays_unwritten(device, dtype, held, pitch):
    kernel = through_a_fragment(dtype, held)
    for rows, start, width, left in [
        (4, 0, 600, 8),
        (4, 0, 301, 0),
        (4, 3, 301, -3),
        (3, 5, 600, 203),
        (1, 1, 5, -1),
        (4, 3, 0, -3),
    ]:
        source = torch.randint(1, 200, (ROWS, pitch), device=device).to(dtype)
        target, tile = torch.zeros_like(source), source.new_ones(ROWS, COLUMNS, dtype=held)
        x, y = (t[:rows, start : start + width] for t in (source, target))
        kernel(x, left, tile, y)

        padded = torch.nn.functional.pad(x, (8, 1024, 0, ROWS - rows))
        assert torch.equal(tile, padded[:, 8 + left :][:, :COLUMNS].to(held))
        covered = slice(max(left, 0), left + COLUMNS)
        assert torch.equal(y[:, covered], x[:, covered])
        assert target.count_nonzero() == x[:, covered].numel()
    assert "load_vector<16>" in kernel.get_kernel_source()
