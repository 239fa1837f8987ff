"""A libcuda that records its calls, so that the real cuda-python bindings run with no GPU.

The bindings keep the first libcuda that they load, so install this in a process of its own.
"""

import ctypes
import struct
import subprocess
import threading
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64
from types import SimpleNamespace

INVALID_VALUE, INVALID_CONTEXT = 1, 201
CAPABILITIES = [(9, 0), (9, 0), (8, 0)]
MULTIPROCESSORS, BLOCKS_PER_MULTIPROCESSOR, RESIDENT_CLUSTERS = 132, 2, 60
SCRATCH_ADDRESS, MAILBOX_VARIABLE, OWN_STREAM = 0x5000_0000, 0x6000_0000, 0x7000
PARAMETER_BYTES = {"scale": (8, 8, 4, 4, 8, 4), "resize": (4, 128, 128)}

_SHIM = """
void* (*resolve)(const char*);
extern "C" int cuGetProcAddress_v2(const char* name, void** found, int, unsigned long, void*) {
  *found = resolve(name);
  return 0;
}
"""
# CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION and CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_ATTRIBUTES, _ATTRIBUTE_BYTES = {4: ("cluster", "3I"), 6: ("dependent", "i")}, 72
_POINTER = c_uint64
_signatures = {}


def _exported(*argument_types):
    def register(method):
        _signatures[method.__name__] = ctypes.CFUNCTYPE(c_int, *argument_types)
        return method

    return register


def _read(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _write(address, layout, *values):
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))
    return 0


def _read_config(address):
    *sizes, stream, attributes, count = _read(address, "7IPPI")
    found = {"cluster": None, "dependent": None}
    for attribute in (attributes + index * _ATTRIBUTE_BYTES for index in range(count)):
        name, layout = _ATTRIBUTES[_read(attribute, "i")[0]]
        found[name] = _read(attribute + 8, layout)
    grid, block = tuple(sizes[:3]), tuple(sizes[3:6])
    return SimpleNamespace(grid=grid, block=block, shared=sizes[6], stream=stream, **found)


class _ThreadState(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = 0


class FakeDriver:
    def __init__(self, folder):
        self.thread = _ThreadState()
        self.launches, self.maps, self.functions = [], [], []
        self.registered, self.queued, self.copied = [], {}, {}
        self.replaced = 0
        self.launch_status = 0
        self.version = 13000

        library = folder / "libcuda.so.1"
        command = ["c++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
        subprocess.run([*command, "-xc++", "-"], input=_SHIM, text=True, check=True)
        self._callbacks = {name: kind(getattr(self, name)) for name, kind in _signatures.items()}
        self._resolve = ctypes.CFUNCTYPE(_POINTER, c_char_p)(self._address_of)
        slot = c_uint64.in_dll(ctypes.CDLL(str(library)), "resolve")
        slot.value = ctypes.cast(self._resolve, ctypes.c_void_p).value

    def _address_of(self, name):
        callback = self._callbacks.get(name.decode())
        return ctypes.cast(callback, ctypes.c_void_p).value if callback else 0

    @property
    def context(self):
        return self.thread.contexts[-1] if self.thread.contexts else 0

    def decode_map(self, data):
        address, number = struct.unpack_from("QQ", data)
        return {"address": address, **self.maps[number]}

    @_exported(c_uint)
    def cuInit(self, flags):
        return 0

    @_exported(_POINTER)
    def cuDriverGetVersion(self, out):
        return _write(out, "i", self.version)

    @_exported(_POINTER, c_int)
    def cuDeviceGet(self, out, index):
        return _write(out, "i", index)

    @_exported(_POINTER, c_int, c_int)
    def cuDeviceGetAttribute(self, out, attribute, device):
        major, minor = CAPABILITIES[device]
        return _write(out, "i", {16: MULTIPROCESSORS, 75: major, 76: minor}[attribute])

    @_exported(_POINTER, c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        return _write(out, "P", 100 + device)

    @_exported(_POINTER)
    def cuCtxGetCurrent(self, out):
        return _write(out, "P", self.context)

    @_exported(_POINTER)
    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)
        return 0

    @_exported(_POINTER)
    def cuCtxPopCurrent(self, out):
        return _write(out, "P", self.thread.contexts.pop())

    @_exported(_POINTER)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, (self.thread.capture_mode,) = self.thread.capture_mode, _read(mode, "i")
        return _write(mode, "i", previous)

    @_exported(_POINTER, _POINTER)
    def cuModuleLoadData(self, out, image):
        if ctypes.string_at(image, 4) != b"\x7fELF" or self.thread.capture_mode != 2:
            return INVALID_VALUE
        return _write(out, "P", self.context) if self.context else INVALID_CONTEXT

    @_exported(_POINTER, _POINTER, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        self.functions.append(SimpleNamespace(name=name.decode(), context=module, shared=49152))
        return _write(out, "P", len(self.functions))

    @_exported(_POINTER, _POINTER, _POINTER, c_char_p)
    def cuModuleGetGlobal(self, out, size, module, name):
        address = {b"scratch": SCRATCH_ADDRESS, b"ts_mailbox": MAILBOX_VARIABLE}.get(name)
        return _write(out, "P", address) if address else INVALID_VALUE

    @_exported(_POINTER, c_size_t, c_uint)
    def cuMemHostRegister(self, address, size, flags):
        self.registered.append(address)
        return 0 if self.thread.capture_mode == 2 else INVALID_VALUE

    @_exported(_POINTER, _POINTER, c_uint)
    def cuMemHostGetDevicePointer(self, out, address, flags):
        return _write(out, "P", address) if address in self.registered else INVALID_VALUE

    @_exported(_POINTER, c_uint)
    def cuStreamCreate(self, out, flags):
        return _write(out, "P", OWN_STREAM) if flags == 1 else INVALID_VALUE  # Non-blocking.

    @_exported(_POINTER, _POINTER, c_size_t, _POINTER)
    def cuMemcpyHtoDAsync(self, dst, src, size, stream):
        self.queued[dst] = ctypes.string_at(src, size)
        return 0 if stream == OWN_STREAM else INVALID_VALUE

    @_exported(_POINTER)
    def cuStreamSynchronize(self, stream):
        self.copied |= self.queued
        return 0 if stream == OWN_STREAM else INVALID_VALUE

    @_exported(_POINTER)
    def cuStreamDestroy(self, stream):
        return 0

    @_exported(_POINTER, c_int, c_int)
    def cuFuncSetAttribute(self, handle, attribute, value):
        if attribute != 8:  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            return INVALID_VALUE
        self.functions[handle - 1].shared = value
        return 0

    @_exported(_POINTER, _POINTER, c_int, c_size_t)
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, handle, threads, shared):
        fits = shared <= self.functions[handle - 1].shared
        return _write(out, "i", BLOCKS_PER_MULTIPROCESSOR if fits else 0)

    @_exported(_POINTER, _POINTER, _POINTER)
    def cuOccupancyMaxActiveClusters(self, out, handle, address):
        config = _read_config(address)
        if not config.cluster or config.grid[0] % config.cluster[0]:
            return INVALID_VALUE
        fits = config.shared <= self.functions[handle - 1].shared
        return _write(out, "i", RESIDENT_CLUSTERS if fits else 0)

    @_exported(_POINTER, c_int, c_uint, *[_POINTER] * 5, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, out, dtype, rank, address, sizes, pitches, box, steps, *modes):
        if not self.context:
            return INVALID_CONTEXT
        interleave, swizzle, _, fill = modes
        if interleave or fill or not pitches or _read(steps, f"{rank}I") != (1,) * rank:
            return INVALID_VALUE
        self.maps.append(
            {
                "dtype": dtype,
                "sizes": _read(sizes, f"{rank}Q"),
                "pitches": _read(pitches, f"{rank - 1}Q"),
                "box": _read(box, f"{rank}I"),
                "swizzle": swizzle,
            }
        )
        return _write(out, "QQ", address, len(self.maps) - 1)

    @_exported(_POINTER, _POINTER)
    def cuTensorMapReplaceAddress(self, tensor_map, address):
        if tensor_map % 64 or address % 16:
            return INVALID_VALUE
        self.replaced += 1
        return _write(tensor_map, "Q", address) if self.context else INVALID_CONTEXT

    @_exported(_POINTER, _POINTER, _POINTER, _POINTER)
    def cuLaunchKernelEx(self, address, handle, parameters, extra):
        launch, function = _read_config(address), self.functions[handle - 1]
        if self.context != function.context:
            return INVALID_CONTEXT
        if extra or launch.shared > function.shared:
            return INVALID_VALUE
        sizes = PARAMETER_BYTES[function.name]
        pointers = _read(parameters, f"{len(sizes)}P")
        launch.args = [ctypes.string_at(*place) for place in zip(pointers, sizes, strict=True)]
        launch.context = self.context
        self.launches.append(launch)
        return self.launch_status
