import pytest
import torch

from tests.csrc.handwritten import body_spec, edited, integers, run_body
from torch_tilescale.runtime.emulator import EmulatorError
from torch_tilescale.runtime.executable import Executable

CP_ASYNC = """
  if (thread == 0) ts::mbarrier_init(BARRIER(flags, 0), 128);
  ts::sync_block();
  ts::cp_async(buffer + 16 * thread, x + 4 * thread, thread % 5 * 4);
  WAIT
  ts::copy_vector<16>(out + 4 * thread, buffer + 16 * (127 - thread));
"""


@pytest.mark.parametrize(
    "wait",
    [
        "ts::cp_async_wait_all(); ts::sync_block();",
        "ts::cp_async_arrive(BARRIER(flags, 0)); ts::wait(BARRIER(flags, 0), 0);",
    ],
    ids=["wait_all", "mbarrier"],
)
def test_cp_async_fills_with_zeros(device, wait):
    x = integers(512).view(128, 4) + 1
    out = run_body(edited(CP_ASYNC, "WAIT", wait), device, x, torch.zeros_like(x))
    valid = torch.arange(4) < torch.arange(128)[:, None] % 5
    assert torch.equal(out, (x * valid).flip(0))


@pytest.mark.parametrize(
    "wait", ["ts::sync_block();", "ts::sync_block(); ts::cp_async_wait_all();"]
)
def test_cp_async_needs_its_own_threads_wait(wait):
    with pytest.raises(EmulatorError, match=r"reads buffer .* a cp_async is still writing"):
        run_body(edited(CP_ASYNC, "WAIT", wait), "cpu", integers(512), integers(512))


def test_stmatrix_takes_the_accumulator_layout(device):
    body = """
      const int* const pair = x + thread / 4 * 8 + thread % 4;
      ts::stmatrix(buffer + thread % 16 * 32 + thread / 16 * 16, pair[0], pair[64], pair[4], pair[68]);
      ts::sync_warp();
      ts::copy_vector<16>(out + 4 * thread, buffer + 16 * thread);
    """
    x = integers(128) * 0x10003
    assert torch.equal(run_body(body, device, x, torch.zeros_like(x), threads=32), x)


def test_atomics_add_across_blocks(device):
    for x in (integers(384), integers(384).float()):
        body = "ts::atomic_add(out + thread % 4, x[block * 128 + thread]);"
        out = run_body(body, device, x, torch.ones(4, dtype=x.dtype), blocks=3)
        assert out.tolist() == (x.view(-1, 4).sum(0) + 1).tolist()


def test_unwritten_shared_memory_is_nan_if_it_may_be_read(monkeypatch):
    monkeypatch.setenv("TILESCALE_EMULATOR_UNWRITTEN", "1")
    body = "out[thread] = reinterpret_cast<float*>(buffer)[thread];"
    assert run_body(body, "cpu", torch.zeros(1), torch.zeros(128)).isnan().all()


FAULTS = {
    "global read": (
        "out[thread] = x[thread + 1];",
        "thread 127: reads 4 bytes at byte 512 of 'x', which has 512",
    ),
    "global write": ("out[thread - 1] = 0;", "thread 0: writes 4 bytes at byte -4 of 'out'"),
    "wild pointer": ("out[(1ll << 40) + thread] = 0;", "which is in no tensor"),
    "input written": (
        "const_cast<int*>(x)[thread] = 0;",
        "writes to 'x', which the kernel declares that it only reads",
    ),
    "shared write": ("buffer[2000 + thread] = 0;", "at byte 2064 of shared memory, which has 2064"),
    "shared vector": (
        "ts::copy_vector<16>(buffer + 8, x);",
        r"buffer \(byte 8\), which is not aligned to 16",
    ),
    "global vector": (
        "ts::copy_vector<8>(out, x + 1);",
        "reads 8 bytes at global address .* not aligned to 8",
    ),
    "stmatrix row": (
        "ts::stmatrix(buffer + 8 * thread, 0, 0, 0, 0);",
        "stmatrix needs an address aligned to 16",
    ),
    "stmatrix range": (
        "ts::stmatrix(buffer + 32 * thread, 0, 0, 0, 0);",
        "stmatrix uses 16 bytes at byte 2080",
    ),
    "cp_async source": ("ts::cp_async(buffer + 16 * thread, x + 1, 16);", "not aligned to 16"),
    "cp_async target": ("ts::cp_async(out, x, 16);", "cp_async (is given|uses) .* shared memory"),
    "division": ("out[thread] = 7 / x[thread];", "thread 0: divides an integer by zero"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_faulty_access(body, message):
    # Apart, so that a stray access to one cannot land in the other.
    x, out = integers(2048)[:128], integers(2048)[1024:1152]
    with pytest.raises(EmulatorError, match=message):
        Executable(body_spec(body, x, out))(x, out)
