import pytest
import torch
import torch.nn.functional as F
from language.harness import assert_equal, compile_body, integers, refused, run

import torch_tilescale.language as T


@pytest.mark.parametrize("space", ["shared", "fragment", "local"])
@pytest.mark.parametrize("shape", [(96,), (4, 3, 8), (2, 2, 24), (8, 12), (3, 32)])
def test_a_reshaped_tile_is_the_same_memory(device, space, shape):
    last = tuple(size - 1 for size in shape)

    @T.prim_func
    def kernel(X: T.Tensor((4, 24)), Y: T.Tensor(shape), Z: T.Tensor(shape)):
        with T.Kernel(1, threads=32):
            tile = getattr(T, f"alloc_{space}")((4, 24), T.float32)
            other = T.reshape(tile, shape)
            T.copy(X, tile)
            T.copy(other, Y)
            old = tile[3, 23]
            T.copy(Z, other)
            other[last] = old
            T.copy(tile, X)

    x, y, z = integers(4, 24), torch.zeros(shape), integers(*shape)
    before = x.clone()
    run(kernel, device, x, y, z)
    z[last] = before[3, 23]
    assert_equal(y, before.view(shape))
    assert_equal(x, z.view(4, 24))


def test_views_of_a_pipelined_tile_and_of_a_product(device):
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(
        A: T.Tensor((rows, 4, 64), T.half), B: T.Tensor((256, 32), T.half), C: T.Tensor((64, 4))
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 32), T.float16)
            acc = T.alloc_fragment((64, 32), T.float32)
            flat, in_groups = T.reshape(A, (rows, 256)), T.reshape(acc, (64, 4, 8))
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(flat[0, k * 64], a)
                T.copy(B[k * 64, 0], b)
                T.gemm(T.reshape(a, (1, 64, 64)), b, acc)
                for i, g, j in T.Parallel(64, 4, 8):
                    in_groups[i, g, j] += T.reshape(b, 2048)[i * 32 + g]
            T.reduce_sum(in_groups, C)

    a, b, c = integers(50, 4, 64).half(), integers(256, 32).half(), torch.zeros(64, 4)
    assert "Role producer" in run(kernel, device, a, b, c).get_kernel_source()
    product = F.pad(a.view(50, 256).float() @ b.float(), (0, 0, 0, 14))
    assert_equal(c, product.view(64, 4, 8).sum(2) + 8 * b.view(4, 64, 32).sum(0)[:, :4])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.int32, torch.float64])
def test_a_view_of_another_type_has_the_same_bits(device, dtype):
    shape = (8, 128 // dtype.itemsize)

    @T.prim_func
    def swap(X: T.Tensor((8, 32)), Y: T.Tensor(shape, dtype), Z: T.Tensor(shape, dtype)):
        with T.Kernel(1):
            tile = T.alloc_shared((8, 32), T.float32)
            T.copy(X, tile)
            T.copy(T.view(tile, dtype=dtype), Y)
            T.copy(Z, T.view(tile, shape, dtype))
            T.copy(tile, X)

    x, z = integers(8, 32), torch.randn(8, 32)
    before, y = x.clone(), torch.zeros(shape, dtype=dtype)
    assert run(swap, device, x, y, z.view(dtype)).get_cubin()
    assert_equal(y.view(torch.float32), before)
    assert_equal(x, z)


def test_a_wider_view_is_read_before_it_is_written(device):
    @T.prim_func
    def add(X: T.Tensor(64, T.uint8)):
        with T.Kernel(1):
            tile = T.alloc_shared(64, T.uint8)
            T.copy(X, tile)
            for i in T.Parallel(16):
                T.view(tile, dtype=T.int32)[i] += 1
            T.copy(tile, X)

    x = torch.full((16,), 0xFFFF, dtype=torch.int32)
    run(add, device, x.view(torch.uint8))
    assert_equal(x, [0x10000] * 16)


def test_safe_values(device):
    @T.prim_func
    def kernel(X: T.Tensor((5, 12)), Y: T.Tensor((8, 16)), Most: T.Tensor(9)):
        with T.Kernel(1):
            T.annotate_safe_value({X: -100})
            tile = T.alloc_shared((8, 16), T.float32)
            T.copy(X[-1, 0], tile)
            T.copy(tile, Y)
            T.reduce_min(X[0:8, 0:12], Most[0:8])
            Most[8] = X[0, 12]

    x, y, most = integers(5, 12), torch.zeros(8, 16), torch.zeros(9)
    run(kernel, device, x, y, most)
    assert_equal(y, F.pad(x, (0, 4, 1, 2), value=-100))
    assert_equal(most, F.pad(x.amin(1), (0, 4), value=-100))


@pytest.mark.parametrize(
    "channels, size, stride, dilation, pad", [(16, 3, 1, 1, 1), (5, 2, 2, 3, 2)]
)
def test_im2col_gives_the_patch_matrix(device, channels, size, stride, dilation, pad):
    image = integers(2, 6, 7, channels).half()
    patches = F.unfold(image.permute(0, 3, 1, 2).float(), size, dilation, pad, stride)
    expected = patches.unflatten(1, (channels, -1)).permute(0, 3, 2, 1).flatten(0, 1).flatten(1)

    @T.prim_func
    def unfold(Image: T.Tensor(image.shape, T.float16), Matrix: T.Tensor((96, 160), T.float16)):
        with T.Kernel(3, 5) as (row, column):
            tile = T.alloc_shared((32, 32), T.float16)
            T.im2col(Image, tile, row, column, size, stride, dilation, pad)
            T.copy(tile, Matrix[row * 32, column * 32])

    matrix = torch.ones(96, 160).half()
    run(unfold, device, image, matrix)
    assert_equal(matrix, F.pad(expected, (0, 160 - expected.shape[1], 0, 96 - len(expected))))


def test_mistakes():
    def other_size(X):
        T.reshape(X, (4, 4))  # here

    def split_word(X):
        T.view(T.alloc_shared(6, T.float32), (4, 3), T.float16)  # here

    def too_late(X):
        X[0, 0] = X[1, 1]
        T.annotate_safe_value({X: 1})  # here

    def stale(X):
        tile, kept = T.alloc_shared((8, 8), T.float32), {}
        kept["old"] = T.reshape(tile, 64)[0]
        tile[0, 0] = 1
        X[0, 0] = kept["old"]  # here

    for body, message in [
        (other_size, "(?s)not the size of float32.*256 and 64 bytes"),
        (split_word, "A row of 3 float16 cannot stand for whole float32 elements"),
        (too_late, "before the kernel reads it"),
        (stale, "tile is written between"),
    ]:
        with refused(message):
            compile_body(body)


@pytest.mark.parametrize("space", ["shared", "fragment"])
def test_a_copy_within_a_view_reads_before_it_writes(device, space):
    @T.prim_func
    def kernel(X: T.Tensor((12, 10))):
        with T.Kernel(1):
            tile = getattr(T, f"alloc_{space}")((12, 10), T.float32)
            T.copy(X, tile)
            view = T.reshape(tile, (10, 12))
            T.copy(view[0:9, :], view[1:10, :])
            T.copy(tile, X)

    x = integers(12, 10)
    rows = x.clone().view(10, 12)
    run(kernel, device, x)
    assert_equal(x.view(10, 12), torch.cat([rows[:1], rows[:9]]))


@pytest.mark.parametrize("option", [{"to_tf32": True}, {"prefer_instruction": "cp_async"}])
def test_a_copy_by_elements_refuses_another_instruction(option):
    def body(X):
        T.copy(X, T.reshape(T.alloc_shared((4, 16), T.float32), (8, 8)), **option)  # here

    with refused("element by element"):
        compile_body(body)
