"""The layouts here are written out from the PTX manual's tables, one index at a time."""

import pytest
import torch

from tests.csrc.handwritten import edited, integers, run_body
from torch_tilescale.runtime.emulator import EmulatorError

LANE = torch.arange(32)
GROUP, IN_GROUP = LANE // 4, LANE % 4
TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "u8": torch.uint8,
}
PAIRS = [(t, t) for t in TYPES] + [("e4m3", "e5m2"), ("e5m2", "e4m3"), ("s8", "u8"), ("u8", "s8")]


def operand(kind, rows):
    low, high = {"s8": (-128, 128), "u8": (0, 256)}.get(kind, (-4, 5))
    return torch.randint(low, high, (rows, 32 // TYPES[kind].itemsize)).to(TYPES[kind])


def test_mma_of_every_pair_of_types(device):
    words, expected, body = [], [], ""
    for number, (left, right) in enumerate(PAIRS):
        a, b = operand(left, 16), operand(right, 8)
        of_a, of_b = a.view(torch.int32), b.view(torch.int32)
        held = [of_a[GROUP + 8 * (i % 2), IN_GROUP + 4 * (i // 2)] for i in range(4)]
        words.append(torch.stack(held + [of_b[GROUP, IN_GROUP + 4 * i] for i in range(2)], 1))
        c = a.double() @ b.double().T + torch.arange(2).repeat(4)
        sums = [c[GROUP + 8 * (i // 2), IN_GROUP * 2 + i % 2] for i in range(4)]
        expected.append(torch.stack(sums, 1))
        body += f"""{{
          uint held[6];
          for (int i = 0; i < 6; ++i) held[i] = x[({number} * 32 + thread) * 6 + i];
          {"int" if left in ("s8", "u8") else "float"} d[4] = {{0, 1, 0, 1}};
          ts::mma<ts::Operand::{left}, ts::Operand::{right}>(d, held, held + 4);
          for (int i = 0; i < 4; ++i) out[({number} * 32 + thread) * 4 + i] = int(d[i]);
        }}"""
    expected = torch.stack(expected).int()
    out = run_body(body, device, torch.stack(words), torch.zeros_like(expected), threads=32)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("count", "transposed"), [(4, False), (4, True), (2, False), (2, True)])
def test_ldmatrix(device, count, transposed):
    body = f"""
      ts::copy_vector<16>(buffer + 64 + 16 * thread, x + 8 * thread);
      ts::sync_warp();
      uint m[{count}];
      ts::ldmatrix<{count}, {int(transposed)}>(m, buffer + 16 * (31 - thread), 64);
      for (int i = 0; i < {count}; ++i) out[thread * {count} + i] = m[i];
    """
    x = torch.arange(256).half()
    out = run_body(body, device, x, integers(32 * count), threads=32)
    matrices = x.view(32, 8).flip(0).view(4, 8, 8)[:count]
    pairs = (matrices.mT if transposed else matrices).reshape(count, 32, 2)
    assert torch.equal(out.view(torch.half).view(32, count, 2), pairs.transpose(0, 1))


def test_rounding_to_tf32(device):
    x = torch.randn(32)
    x[:3] = torch.tensor([1 + 2**-11, -1 - 2**-11, torch.inf])
    body = """
      uint word = __float_as_uint(x[thread]);
      ts::round_to_tf32<1>(&word);
      out[thread] = __uint_as_float(word & 0xffffe000);
    """
    out = run_body(body, device, x, torch.zeros(32), threads=32)
    assert out[:3].tolist() == [1 + 2**-10, -1 - 2**-10, torch.inf]
    assert ((out - x)[3:].abs() <= x[3:].abs() * 2**-11).all()


GROUPS = """
  ts::copy_vector<16>(buffer + 16 * thread, x);
  ts::cp_async_whole(buffer, 16 * thread, x + 4 * thread, thread % 2, thread % 3);
  ts::cp_async_commit();
  ts::cp_async(buffer + 512 + 16 * thread, x, 16);
  ts::cp_async_commit();
  ts::cp_async_commit();
  ts::cp_async_wait<2>();
  ts::sync_block();
  ts::copy_vector<16>(out + 4 * thread, buffer + 16 * (31 - thread));
  ts::cp_async_wait_all();
"""


def test_a_wait_counts_groups_and_a_whole_copy_can_clear_or_skip(device):
    x = integers(128).view(32, 4) + 1
    out = run_body(GROUPS, device, x, torch.zeros_like(x), threads=32)
    expected = torch.where(LANE[:, None] % 3 > 0, x * (LANE[:, None] % 2), x[0])
    assert torch.equal(out, expected.flip(0).int())


def test_the_newest_groups_have_not_landed():
    body = edited(GROUPS, "wait<2>", "wait<3>")
    with pytest.raises(EmulatorError, match="a cp_async is still writing"):
        run_body(body, "cpu", integers(128), integers(128), threads=32)
