"""The CUDA driver calls that happen once for a GPU, a kernel or a layout."""

import contextlib
import ctypes
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cuda

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.machine import (
    BLACKWELL,
    H100,
    MACHINES,
    PORTABLE_CLUSTER,
    machine_with,
)
from torch_tilescale.runtime.binding import SCRATCH_BYTES
from torch_tilescale.runtime.errors import ClusterTooLarge, DeviceError
from torch_tilescale.runtime.nvrtc import cached_cubin
from torch_tilescale.runtime.tensor_map import TensorMap

TENSOR_MAP_BYTES = 128

# CUDA 12.3 gave graphs the kind of edge that a dependent launch is captured as.
_DEPENDENT_LAUNCH_VERSION = 12030

_GPUS = {
    H100.arch: "a Hopper GPU (sm_90), such as an H100 or H200",
    BLACKWELL: "a Blackwell GPU (sm_100), such as a B200",
}
_SCRATCH_SOURCE = f"__device__ __align__(128) unsigned char scratch[{SCRATCH_BYTES}];"

# The type decides what a reducing copy adds. Plain copies need only its width.
_MAP_TYPES = {"float16", "bfloat16", "float32", "float64", "int32", "int64"}
_SWIZZLES = {
    0: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}

_log = logging.getLogger(__name__)


def failure(what: str, status: Any) -> DeviceError:
    problem = f"{what} failed with {status.name}."
    if status == cuda.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        return ClusterTooLarge(f"{problem} On part of a GPU, use clusters of up to 8 blocks.")
    return DeviceError(problem)


def call(function: Any, *args: object) -> Any:
    """The result of a driver function, which gives a status first and never raises for it."""
    status, *results = function(*args)
    if status:
        raise failure(function.__name__, status)
    return results[0] if results else None


@dataclass(frozen=True, eq=False)
class Gpu:
    index: int
    context: Any  # The primary one, which torch uses too.
    multiprocessors: int
    arch: str
    shared_bytes: int

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call(cuda.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            call(cuda.cuCtxPopCurrent)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Loading allocates, which a stream capture would otherwise forbid in every thread."""
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            mode = call(cuda.cuThreadExchangeStreamCaptureMode, relaxed)
            try:
                yield
            finally:
                call(cuda.cuThreadExchangeStreamCaptureMode, mode)


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel, loaded on one GPU. `resident_blocks` of it fit there at once."""

    gpu: Gpu
    name: str
    module: Any
    handle: Any
    threads: int
    cluster: int
    shared_bytes: int
    resident_blocks: int


@functools.cache
def open_gpu(index: int, arch: str) -> Gpu:
    """The GPU that torch calls `cuda:index`. Raises DeviceError unless it runs `arch`.
    Portable code is built for the GPU's own architecture, which is then the result's."""
    call(cuda.cuInit, 0)
    device = call(cuda.cuDeviceGet, index)

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cuda.cuDeviceGetAttribute, which, device))

    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    own, machine = f"sm_{major}{minor}", MACHINES[arch]
    if not (machine.capability <= (major, minor) if machine.is_portable else arch == f"{own}a"):
        needed = _GPUS.get(arch, "that or a later one")
        raise DeviceError(f"cuda:{index} is an {own} GPU; kernels for {arch} need {needed}.")
    table = machine_with((major, minor))
    assert table, "it is no older than the target"
    context = call(cuda.cuDevicePrimaryCtxRetain, device)
    built = own if machine.is_portable else arch
    return Gpu(index, context, attribute("MULTIPROCESSOR_COUNT"), built, table.shared_bytes)


@functools.cache  # Never unloaded: a CUDA graph may replay the kernel at any later time.
def load_function(
    gpu: Gpu, cubin: bytes, name: str, threads: int, cluster: int, shared_bytes: int
) -> Function:
    if shared_bytes > gpu.shared_bytes:
        raise DeviceError(
            f"{name} needs {shared_bytes:,} bytes of shared memory, and a block on "
            f"cuda:{gpu.index} has {gpu.shared_bytes:,}. Compile it for {gpu.arch}."
        )
    with gpu.loading():
        module = call(cuda.cuModuleLoadData, cubin)
        handle = call(cuda.cuModuleGetFunction, module, name.encode())
        shared_limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cuda.cuFuncSetAttribute, handle, shared_limit, shared_bytes)
        if cluster > PORTABLE_CLUSTER:
            large = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            call(cuda.cuFuncSetAttribute, handle, large, 1)
        if cluster > 1:
            config = launch_config(cluster * gpu.multiprocessors, threads, cluster, shared_bytes, 0)
            resident = cluster * call(cuda.cuOccupancyMaxActiveClusters, handle, config)
        else:
            occupancy = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor
            resident = gpu.multiprocessors * call(occupancy, handle, threads, shared_bytes)
    if not resident:
        raise DeviceError(
            f"{name} does not fit on cuda:{gpu.index}: it needs clusters of {cluster} blocks, "
            f"each with {threads} threads and {shared_bytes} bytes of shared memory."
        )
    return Function(gpu, name, module, handle, threads, cluster, shared_bytes, resident)


@functools.cache
def scratch_address(gpu: Gpu) -> int:
    """SCRATCH_BYTES of zeros. A module's variable, since that needs no stream to clear it."""
    cubin = cached_cubin(_SCRATCH_SOURCE, gpu.arch).binary
    with gpu.loading():
        return int(call(cuda.cuModuleGetGlobal, call(cuda.cuModuleLoadData, cubin), b"scratch"))


@functools.cache
def can_launch_early() -> bool:
    """A dependent kernel is as right, and only slower, when it is launched in the ordinary way."""
    version = int(call(cuda.cuDriverGetVersion))
    if version < _DEPENDENT_LAUNCH_VERSION:
        _log.warning("Dependent launch is off: it needs a driver for CUDA 12.3 or later.")
    return version >= _DEPENDENT_LAUNCH_VERSION


def launch_config(
    blocks: int, threads: int, cluster: int, shared_bytes: int, stream: int, dependent: bool = False
) -> Any:
    config, attributes, kinds = cuda.CUlaunchConfig(), [], cuda.CUlaunchAttributeID
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cuda.CUstream(stream)
    if cluster > 1:
        attributes.append(attribute := cuda.CUlaunchAttribute())
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if dependent:
        attributes.append(attribute := cuda.CUlaunchAttribute())
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def encode(tensor_map: TensorMap) -> bytes:
    """The bytes of a CUtensorMap. The driver wants a current context for this."""
    width = BYTES[tensor_map.dtype]
    element = tensor_map.dtype.upper() if tensor_map.dtype in _MAP_TYPES else f"UINT{8 * width}"
    element = "TFLOAT32" if tensor_map.to_tf32 else element
    encoded = call(
        cuda.cuTensorMapEncodeTiled,
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(tensor_map.shape),
        tensor_map.address,
        [cuda.cuuint64_t(size) for size in reversed(tensor_map.shape)],
        # A map of rank 1 has no strides, but the array must still exist.
        [cuda.cuuint64_t(stride * width) for stride in tensor_map.strides[-2::-1] or (0,)],
        [cuda.cuuint32_t(size) for size in reversed(tensor_map.box)],
        [cuda.cuuint32_t(1)] * len(tensor_map.shape),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[tensor_map.swizzle_bytes],
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
