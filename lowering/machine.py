"""The tables of the machines: capacities that schedules must fit, and rates that rank them."""

from dataclasses import dataclass, replace

WARP = 32
WARPGROUP = 128
WARPGROUP_WARPS = WARPGROUP // WARP
WGMMA_ROWS = 64
WGMMA_MAX_COLUMNS = 256
MMA_ROWS, MMA_COLUMNS = 16, 8
# How much of K one wgmma or mma.sync takes.
MMA_DEPTH_BYTES = 32
TMA_MAX_BOX = 256
TMA_MAX_RANK = 5
# A larger cluster than the portable one needs the driver's leave.
PORTABLE_CLUSTER, LARGEST_CLUSTER = 8, 16
# It has cluster launch control, and no wgmma.
BLACKWELL = "sm_100a"
_DRIVER_BYTES = 1024


@dataclass(frozen=True, eq=False)
class Machine:
    """Rates are per multiprocessor and per cycle, and latencies in cycles, unless named.

    Code for a machine that `is_portable` uses no TMA, cluster, setmaxnreg or stmatrix, and builds
    for every later GPU too.
    """

    name: str = "H100"
    arch: str = "sm_90a"
    is_portable: bool = False
    has_wgmma: bool = True
    has_fp8: bool = True
    multiprocessors: int = 132
    shared_bytes: int = 232_448
    registers: int = 65_536
    thread_registers: int = 255
    named_barriers: int = 16
    resident_warps: int = 64
    resident_blocks: int = 32

    tensor_flops: float = 4096.0  # In 16 bits. Twice that in fp8, and half in TF32.
    mma_flops: float = 2560.0  # The same by mma.sync.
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

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.arch.removeprefix("sm_").removesuffix("a")), 10)

    def blocks_with(self, shared_bytes: int) -> int:
        """How many blocks of this size fit a multiprocessor. The driver adds a kilobyte to each."""
        return (self.shared_bytes + _DRIVER_BYTES) // (shared_bytes + _DRIVER_BYTES)


H100 = Machine()

# The others' capacities and peak rates are NVIDIA's. Their latencies are the H100's, not fitted.
_A100 = Machine(
    name="sm_80",
    arch="sm_80",
    is_portable=True,
    has_wgmma=False,
    has_fp8=False,
    multiprocessors=108,
    shared_bytes=166_912,
    tensor_flops=2048.0,
    mma_flops=2048.0,
    lanes=64.0,
    cycles_per_microsecond=1410.0,
    l2_bandwidth=40.0,
    chip_memory_bandwidth=1100.0,
)
_A10 = replace(
    _A100,
    name="sm_86",
    arch="sm_86",
    multiprocessors=72,
    shared_bytes=101_376,
    resident_warps=48,
    resident_blocks=16,
    tensor_flops=1024.0,
    mma_flops=1024.0,
    lanes=128.0,
    cycles_per_microsecond=1700.0,
    chip_memory_bandwidth=350.0,
)
_L40S = replace(
    _A10,
    name="sm_89",
    arch="sm_89",
    has_fp8=True,
    multiprocessors=142,
    resident_blocks=24,
    cycles_per_microsecond=2500.0,
)
_B200 = replace(H100, name="sm_100a", arch=BLACKWELL, has_wgmma=False, multiprocessors=148)

MACHINES = {
    machine.arch: machine
    for machine in (
        _A100,
        _A10,
        _L40S,
        H100,
        replace(_B200, name="sm_100", arch="sm_100", is_portable=True),
        _B200,
        replace(_L40S, name="sm_120", arch="sm_120", multiprocessors=170),
    )
}


def machine_with(capability: tuple[int, int]) -> Machine | None:
    """The table for a GPU: Hopper's own, or else the latest portable one that it can run."""
    if capability == H100.capability:
        return H100
    earlier = (m for m in MACHINES.values() if m.is_portable and m.capability <= capability)
    return max(earlier, key=lambda machine: machine.capability, default=None)
