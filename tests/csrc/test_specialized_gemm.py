"""A whole warp-specialized kernel, as written and with one mistake at a time."""

import pytest
import torch
from expecttest import assert_expected_inline

from tests.csrc.handwritten import edited, gemm_operands, gemm_spec, kernel_text, product, run
from torch_tilescale.runtime.emulator import EmulatorDeadlock, EmulatorError
from torch_tilescale.runtime.executable import Executable

# Ragged on every side, with more steps than slots and more tiles than blocks.
SIZES = (300, 264, 328)


def planted(old, new, cluster=1):
    return Executable(gemm_spec(edited(kernel_text("gemm"), old, new), cluster))


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("sizes", [(600, 520, 392), (1, 8, 8)])
def test_product_is_exact(device, cluster, sizes):
    a, b, c = gemm_operands(*sizes)
    assert torch.equal(run(gemm_spec(cluster=cluster), device, a, b, c)[2], product(a, b))


@pytest.mark.parametrize("cluster", [1, 2])
def test_product_is_exact_in_other_interleavings(monkeypatch, cluster):
    kernel = Executable(gemm_spec(cluster=cluster))
    for seed in range(1, 6):
        monkeypatch.setenv("TILESCALE_EMULATOR_SEED", str(seed))
        a, b, c = gemm_operands(*SIZES)
        kernel(a, b, c)
        assert torch.equal(c, product(a, b))


@pytest.mark.gpu
def test_rounding_stays_near_the_hardwares():
    a, b, c = (torch.randn_like(x) for x in gemm_operands(*SIZES))
    emulated, real = (run(gemm_spec(), device, a, b, c)[2] for device in ("cpu", "cuda"))
    torch.testing.assert_close(emulated, real, rtol=2**-7, atol=1e-3)


FULL_WAIT = "ts::wait(BARRIER(ab_full, slot), ts::ring_phase<DEPTH>(position));"
EMPTY_WAIT = "ts::wait(BARRIER(ab_empty, slot), ts::ring_phase<DEPTH>(position) ^ 1);"
EARLY_READ = "a wgmma reads [ab]_tiles .* a TMA load is still writing|a TMA load overwrites [ab]_tiles .* a wgmma is still reading"
EARLY_REFILL = "a TMA load overwrites [ab]_tiles .* a wgmma is still reading"

FAULTS = {
    "no wait for a full slot": (FULL_WAIT, "", EARLY_READ),
    "no wait for an empty slot": (EMPTY_WAIT, "", r"one arrival too many on ab_full\[0\]"),
    "no wgmma wait before a release": ("ts::wgmma_wait<1>();", "", EARLY_REFILL),
    "a wgmma wait too shallow": ("ts::wgmma_wait<1>();", "ts::wgmma_wait<2>();", EARLY_REFILL),
    "no wgmma wait before the epilogue": (
        "ts::wgmma_wait<0>();",
        "",
        f"reads an accumulator of a pending wgmma|{EARLY_REFILL}",
    ),
    "the consumer's parity": (FULL_WAIT, FULL_WAIT.replace("));", ") ^ 1);"), EARLY_READ),
    "the producer's parity": (
        EMPTY_WAIT,
        EMPTY_WAIT.replace(" ^ 1", ""),
        r"waiting on ab_empty\[0\] parity 0",
    ),
    "too few arrivals expected": (
        "2 * CLUSTER);",
        "CLUSTER);",
        f"{EARLY_REFILL}|one arrival too many",
    ),
    "too many arrivals expected": (
        "2 * CLUSTER);",
        "3 * CLUSTER);",
        r"waiting on ab_empty\[0\] parity 0",
    ),
    "too few bytes expected": (
        "full, 2 * TILE_BYTES",
        "full, TILE_BYTES",
        EARLY_READ,
    ),
    "too many bytes expected": (
        "full, 2 * TILE_BYTES",
        "full, 3 * TILE_BYTES",
        "0 of 1 arrivals and 16384 bytes",
    ),
    "no proxy fence": (
        "ts::fence_proxy_async();",
        "",
        "a TMA store reads c_tiles .* no fence_proxy_async",
    ),
    "staging reused early": (
        "if (member == 0) ts::tma_store_wait_read<0>();",
        "",
        "stmatrix writes c_tiles .* a TMA store is still reading",
    ),
    "exit during a store": (
        "{ ts::tma_store_wait_read<0>(); }",
        "{}",
        "exits while a TMA store is still reading c_tiles",
    ),
    "too many registers": (
        "grow_registers<232>",
        "grow_registers<240>",
        r"in grow_registers<240> for 72 more registers \(8 are free",
    ),
}


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize(("old", "new", "message"), FAULTS.values(), ids=FAULTS)
def test_planted_fault_is_caught_in_every_interleaving(monkeypatch, cluster, old, new, message):
    kernel = planted(old, new, cluster)
    with pytest.raises(EmulatorError, match=message):
        kernel(*gemm_operands(*SIZES))
    for seed in range(1, 4):
        monkeypatch.setenv("TILESCALE_EMULATOR_SEED", str(seed))
        with pytest.raises(EmulatorError, match=f"seed {seed}"):
            kernel(*gemm_operands(*SIZES))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "ts::cluster_arrive(); ts::cluster_wait();",
            "ts::sync_block();",
            "of block 1 with no cluster barrier since",
        ),
        ("drained < DEPTH", "false", "arrive_remote targets block 0, which has exited"),
    ],
)
def test_blocks_of_a_cluster_must_start_and_end_together(old, new, message):
    with pytest.raises(EmulatorError, match=message):
        planted(old, new, cluster=2)(*gemm_operands(*SIZES))


@pytest.mark.parametrize(
    ("old", "new"), [("<128, 16>(b_tiles", "<64, 16>(b_tiles"), ("(chunk ^ row % 8)", "chunk")]
)
def test_wrong_swizzle_gives_a_wrong_product(old, new):
    a, b, c = gemm_operands(*SIZES)
    planted(old, new)(a, b, c)
    assert (c != product(a, b)).float().mean() > 0.5


def test_deadlock_names_each_role_and_its_barrier():
    with pytest.raises(EmulatorDeadlock) as caught:
        planted("2 * CLUSTER);", "3);")(*gemm_operands(*SIZES))
    assert_expected_inline(
        str(caught.value),
        """\
kernel: no thread can run.

  block 0, role 'producer', thread 0: waiting on ab_empty[0] parity 0 (phase 0 lacks 1 of 3 arrivals and 0 bytes)
  block 0, role 'producer', threads 1-127: exited
  block 0, role 'consumer', threads 128-383: waiting on ab_full[0] parity 1 (phase 1 lacks 1 of 1 arrivals and 0 bytes)""",
    )
