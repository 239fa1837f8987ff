"""The table of the machine: capacities that schedules must fit, and rates that rank them."""

from dataclasses import dataclass

WARP = 32
WARPGROUP = 128
WARPGROUP_WARPS = WARPGROUP // WARP
WGMMA_ROWS = 64
WGMMA_DEPTH_BYTES = 32
WGMMA_MAX_COLUMNS = 256
TMA_MAX_BOX = 256
TMA_MAX_RANK = 5
# A larger cluster than the portable one needs the driver's leave.
PORTABLE_CLUSTER, LARGEST_CLUSTER = 8, 16
# It has cluster launch control, and no wgmma.
BLACKWELL = "sm_100a"


@dataclass(frozen=True)
class Machine:
    """Rates are per multiprocessor and per cycle, and latencies in cycles, unless named."""

    name: str = "H100"
    arch: str = "sm_90a"
    multiprocessors: int = 132
    shared_bytes: int = 232_448
    registers: int = 65_536
    thread_registers: int = 255
    named_barriers: int = 16
    resident_warps: int = 64
    resident_blocks: int = 32

    tensor_flops: float = 4096.0  # In 16 bits. Twice that in fp8, and half in TF32.
    shared_bandwidth: float = 128.0
    lanes: float = 128.0

    # The rest are fitted to timings of GEMM candidates; docs/choosing.md gives the method.
    cycles_per_microsecond: float = 1900.0
    l2_bandwidth: float = 57.0
    store_bandwidth: float = 17.0
    chip_memory_bandwidth: float = 1590.0
    launch_latency: float = 6700.0
    cluster_latency: float = 1000.0
    tile_loop_latency: float = 100.0
    block_latency: float = 1100.0
    load_latency: float = 1150.0
    miss_latency: float = 1700.0
    store_latency: float = 250.0
    gemm_latency: float = 120.0
    sync_latency: float = 20.0
    # The warps that keep a scheduler busy under turns with stage offsets. Fitted to attention.
    busy_warps_in_turns: float = 1.6
    # The exponent of the norm by which limits combine; infinity would take the worst alone.
    overlap: float = 3.9
    # Large kernels are limited by power. These are the cycles of a multiprocessor's share of it
    # that go into a cycle of its tensor cores, a byte that it loads, and a byte through L2.
    tensor_energy: float = 0.745
    load_energy: float = 0.0065
    l2_energy: float = 0.001


H100 = Machine()
