import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def converter(source, target):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor(n, source), Y: T.Tensor(n, target)):
        with T.Kernel(T.ceildiv(n, 2048)) as block:
            tile = T.alloc_fragment(2048, target)
            T.copy(X[block * 2048], tile)
            T.copy(tile, Y[block * 2048])

    return ts.compile(kernel, out_idx=1)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_value_converts_as_in_torch_but_saturates(device, dtype):
    narrow = torch.arange(256, device=device).to(torch.uint8).view(dtype)
    assert_same(converter(dtype, torch.float32)(narrow), narrow)
    wide = torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16)
    largest = torch.finfo(dtype).max
    assert_same(converter(torch.bfloat16, dtype)(wide), wide.clamp(-largest, largest).to(dtype))


def test_arithmetic_on_fp8_is_float32(device):
    @T.prim_func
    def kernel(X: T.Tensor(4, T.float8_e4m3fn), Y: T.Tensor(4, T.float32)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = X[i] * X[i + 1] + 0.25

    x = torch.tensor([448, 448, -3, 2], device=device).to(E4M3)
    assert ts.compile(kernel, out_idx=1)(x).tolist() == [200704.25, -1343.75, -5.75, 0.25]


def product(left, right, k, a_in_registers=False, to_tf32=False, **options):
    options = {"transpose_B": True, "tf32": True, **options}

    @T.prim_func
    def kernel(A: T.Tensor((64, k), left), B: T.Tensor((64, k), right), C: T.Tensor((64, 64))):
        with T.Kernel(1):
            a = (T.alloc_fragment if a_in_registers else T.alloc_shared)((64, k), left)
            b = T.alloc_shared((64, k), right)
            acc = T.alloc_fragment((64, 64), T.float32)
            T.copy(A, a, to_tf32=to_tf32)
            T.copy(B, b)
            T.gemm(a, b, acc, clear_accum=True, **options)
            T.copy(acc, C)

    return ts.compile(kernel, out_idx=2)


@pytest.mark.parametrize(
    "left, right, k, a_in_registers",
    [
        (E4M3, E4M3, 256, False),
        (E4M3, E5M2, 64, False),
        (E5M2, E5M2, 32, True),
        (torch.float32, torch.float32, 64, False),
        (torch.float32, torch.float32, 8, True),
    ],
)
def test_small_integers_multiply_exactly(device, left, right, k, a_in_registers):
    a, b = (torch.randint(-4, 5, (64, k)).float() for _ in "ab")
    result = product(left, right, k, a_in_registers)(a.to(device, left), b.to(device, right))
    assert_same(result.cpu(), a @ b.T)


@pytest.mark.parametrize("to_tf32", [False, True])
def test_the_tensor_cores_truncate_and_a_load_can_round(device, to_tf32):
    a = torch.randn(64, 64, device=device)
    bits = a.view(torch.int32)
    bits[0] = bits[0] & -0x2000 | 0x1000  # Ties, which go to the even neighbour.
    kept = (bits + (0xFFF + (bits >> 13 & 1)) * to_tf32) & -0x2000
    kernel = product(torch.float32, torch.float32, 64, to_tf32=to_tf32)
    assert_same(kernel(a, torch.eye(64, device=device)), kept.view(torch.float32))


@pytest.mark.parametrize(
    "left, right, k, options, message",
    [
        (E4M3, E4M3, 48, {}, "multiples of 16, 8 and 32"),
        (E4M3, torch.half, 64, {}, "a is float8_e4m3fn and b is float16"),
        (torch.half, torch.half, 64, {"to_tf32": True}, "to_tf32 is for a copy from a float32"),
    ],
)
def test_mistakes(left, right, k, options, message):
    with pytest.raises(ts.ProgramError, match=message):
        product(left, right, k, **options).get_kernel_source()


def test_a_number_cannot_be_passed_as_fp8():
    def kernel(X: T.Tensor(1), x: T.float8_e5m2):
        with T.Kernel(1):
            X[0] = x

    with pytest.raises(ts.ProgramError, match=r"pass it as T\.float32"):
        T.prim_func(kernel)
