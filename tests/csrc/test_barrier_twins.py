import pytest
import torch

from tests.csrc.handwritten import body_spec, integers, run_body
from torch_tilescale.runtime.emulator import EmulatorDeadlock, EmulatorError
from torch_tilescale.runtime.executable import Executable


def test_indices_and_election(device):
    body = """
      const int warp = ts::warp_index();
      if (ts::elect_one()) out[block * 4 + warp] = 1000 * ts::block_count() + thread;
    """
    assert (
        run_body(body, device, integers(1), integers(12), blocks=3).tolist()
        == [3000, 3032, 3064, 3096] * 3
    )


def test_clock_advances(device):
    body = (
        "const int64_t before = ts::clock(); ts::sync_block(); out[thread] = ts::clock() > before;"
    )
    assert run_body(body, device, integers(1), integers(128)).tolist() == [1] * 128


def test_named_barriers_hand_data_back_and_forth(device):
    body = """
      int* const box = reinterpret_cast<int*>(buffer);
      int total = 0;
      for (int turn = 0; turn < 3; ++turn) {
        if (thread < 64) {
          box[thread] = x[64 * turn + thread];
          ts::NamedBarrier<128>::arrive(1);
          ts::NamedBarrier<128>::sync(2);
        } else {
          ts::NamedBarrier<128>::sync(1);
          total += box[127 - thread];
          ts::NamedBarrier<128>::arrive(2);
        }
      }
      if (thread >= 64) out[thread - 64] = total;
    """
    x = integers(192).view(3, 64)
    assert run_body(body, device, x, integers(64)).tolist() == x.sum(0).flip(0).tolist()


def test_block_and_cluster_barriers_skip_exited_threads(device):
    body = """
      if (thread >= 64) return;
      reinterpret_cast<int*>(buffer)[thread] = x[thread];
      ts::sync_block();
      ts::cluster_arrive();
      ts::cluster_wait();
      out[block * 64 + thread] = reinterpret_cast<int*>(buffer)[63 - thread];
    """
    out = run_body(body, device, integers(64), integers(128), blocks=2, cluster=2)
    assert torch.equal(out, integers(64).flip(0).repeat(2))


def test_a_spinning_thread_lets_others_run(device):
    body = """
      volatile int* const flag = out;
      if (thread == 0) { while (flag[0] == 0) {} out[1] = flag[0] + 1; }
      if (thread == 96) flag[0] = 5;
    """
    assert run_body(body, device, integers(1), 0 * integers(2)).tolist() == [5, 6]


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setenv("TILESCALE_EMULATOR_TIMEOUT", "1")
    with pytest.raises(EmulatorDeadlock, match=r"(?s)still running after 1 s.*thread 7: running"):
        run_body("while (thread == 7) {}", "cpu", integers(1), integers(1))


INIT = "if (thread == 0) ts::mbarrier_init(BARRIER(flags, 1), 1); ts::cluster_arrive(); ts::cluster_wait();"

DEADLOCKS = {
    "a counted barrier waits for exited warps": (
        "if (thread < 96) ts::NamedBarrier<128>::sync(3);",
        r"threads 0-95: waiting on named barrier 3 \(96 of 128",
    ),
    "a block barrier in one branch": (
        f"{INIT} if (thread < 32) ts::sync_block(); else ts::wait(BARRIER(flags, 1), 0);",
        r"threads 0-31: waiting in sync_block \(32 of 128",
    ),
    "a lane that never rejoins": (
        f"{INIT} if (thread == 0) ts::wait(BARRIER(flags, 1), 0); ts::sync_warp();",
        "threads 1-31: waiting in sync_warp for the other lanes",
    ),
    "a block that never arrives": (
        f"{INIT} if (block) ts::wait(BARRIER(flags, 1), 0); ts::cluster_arrive(); ts::cluster_wait();",
        r"waiting in cluster_wait \(4 warps have not",
    ),
}

FAULTS = {
    "use before init": (
        "ts::arrive(BARRIER(flags, 1));",
        r"flags\[1\] of block 0 before mbarrier_init",
    ),
    "overwritten": (
        f"{INIT} flags[8] = 0; ts::wait(BARRIER(flags, 1), 1);",
        "after it was overwritten",
    ),
    "over-arrival": (
        f"{INIT} ts::arrive_expect_bytes(BARRIER(flags, 1), 16);",
        r"one arrival too many on flags\[1\]",
    ),
    "no arrivals": ("ts::mbarrier_init(BARRIER(flags, 0), 0);", r"flags\[0\] 0 arrivals"),
    "misaligned": ("ts::mbarrier_init(BARRIER(flags + 4, 0), 1);", "aligned to 8 bytes"),
    "parity 2": (f"{INIT} ts::wait(BARRIER(flags, 1), 2);", "parity 2; it must be 0 or 1"),
    "exited peer": (
        f"{INIT} if (block) {{ ts::cluster_arrive(); ts::cluster_wait(); ts::arrive_remote(BARRIER(flags, 1), 0); }}",
        "targets block 0, which has exited",
    ),
    "diverged": (
        "if (thread % 2) ts::sync_warp(); else ts::sync_block();",
        "reaches sync_warp while lane 0 of its warp is in sync_block",
    ),
    "counts differ": (
        "if (thread < 32) ts::NamedBarrier<64>::sync(1); else ts::NamedBarrier<96>::sync(1);",
        "counts 96 threads .* others count 64",
    ),
    "id 16": ("ts::NamedBarrier<128>::sync(16);", "the ids are 1 to 15"),
    "cluster wait alone": ("ts::cluster_wait();", "no cluster_arrive before it"),
    "one warp shrinks": (
        "if (thread < 32) ts::shrink_registers<40>();",
        "a whole warpgroup must grow or shrink together",
    ),
    "growing downwards": (
        "ts::shrink_registers<64>(); ts::grow_registers<40>();",
        "goes the wrong way from 64",
    ),
}


def emulate_pair(body):
    x = integers(1)
    Executable(body_spec(body, x, x, blocks=2, cluster=2))(x, x)


@pytest.mark.parametrize(("body", "message"), DEADLOCKS.values(), ids=DEADLOCKS)
def test_deadlock(body, message):
    with pytest.raises(EmulatorDeadlock, match=message):
        emulate_pair(body)


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_fault(body, message):
    with pytest.raises(EmulatorError, match=message):
        emulate_pair(body)
