"""What the runtime says to the driver. test_driver_calls.py runs these in a fresh process."""

import ctypes
import dataclasses
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from runtime import fake_driver
from runtime.handwritten_kernels import RESIZE, SCALE

from torch_tilescale import _torch_private
from torch_tilescale.lowering.schedule.model import WSGrid
from torch_tilescale.runtime import gpu_launch
from torch_tilescale.runtime.binding import Layout
from torch_tilescale.runtime.driver import can_launch_early
from torch_tilescale.runtime.errors import ArgumentError, DeviceError
from torch_tilescale.runtime.executable import Executable
from torch_tilescale.runtime.scalars import to_bits

FLOAT32, SWIZZLE_128B = 7, 3
SRC, DST = 0x7F00_0000_0000, 0x7F00_1000_0000


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return fake_driver.FakeDriver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(installed, monkeypatch):
    installed.stream, installed.launch_status, installed.replaced = 0, 0, 0
    installed.thread.contexts[:] = [100]
    installed.launches.clear()
    monkeypatch.setattr(_torch_private, "raw_stream_getter", lambda: lambda _: installed.stream)
    return installed


def matrix(rows, columns=24, pitch=40):
    return Layout("float32", (rows, columns), (pitch, 1))


def prepare_resize(src, dst, index=0, spec=RESIZE):
    return Executable(spec).prepare(torch.device("cuda", index), {"src": src, "dst": dst})


def prepare_scale(n, spec=SCALE):
    layouts = {"x": Layout("float32", (n,), (3,)), "y": Layout("float32", (n + 2,), (1,))}
    return Executable(spec).prepare(torch.device("cuda", 0), layouts, {"extra": 2})


def test_pointers_and_numbers_arrive_in_order(driver):
    prepare_scale(1000)((SRC, DST, to_bits("factor", -2.5, "float32"), 2))
    (launch,) = driver.launches
    assert struct.unpack("<QQfiqi", b"".join(launch.args)) == (SRC, DST, -2.5, 1000, 3, 2)
    assert (launch.grid, launch.block, launch.cluster) == ((8, 1, 1), (128, 1, 1), None)


def test_a_null_address_is_never_launched(driver):
    launch = prepare_scale(1000)
    launch((SRC, DST, 0, 2))
    with pytest.raises(ArgumentError, match="y has no memory behind it"):
        launch((SRC, 0, 0, 2))
    assert len(driver.launches) == 1


def test_tensor_maps_are_innermost_first_and_in_bytes(driver):
    prepare_resize(matrix(50), matrix(20, 16, 16))((SRC, DST))
    (launch,) = driver.launches
    common = {"dtype": FLOAT32, "box": (32, 8), "swizzle": SWIZZLE_128B}
    assert struct.unpack("i", launch.args[0]) == (20,)
    assert [driver.decode_map(data) for data in launch.args[1:]] == [
        {"address": SRC, "sizes": (24, 50), "pitches": (160,), **common},
        {"address": DST, "sizes": (16, 20), "pitches": (64,), **common},
    ]
    assert (launch.grid, launch.cluster, launch.shared) == ((4, 1, 1), (2, 1, 1), 65544)


def test_only_a_persistent_grid_is_cut_to_what_is_resident(driver):
    schedule = dataclasses.replace(SCALE.schedule, grid=WSGrid(persistent=True))
    prepare_resize(matrix(8), matrix(100_000))((SRC, DST))
    prepare_scale(128_000 - 2, dataclasses.replace(SCALE, schedule=schedule))((SRC, DST, 0, 2))
    prepare_scale(128_000 - 2)((SRC, DST, 0, 2))
    # 264 blocks fit, and would need four rounds for 1000 tiles. So do 250.
    assert [launch.grid[0] for launch in driver.launches] == [2 * 60, 250, 1000]


@pytest.mark.parametrize(("version", "allowed"), [(12020, None), (12030, (1,)), (13000, (1,))])
def test_only_a_dependent_kernel_may_start_early(driver, version, allowed, monkeypatch, caplog):
    monkeypatch.setattr(driver, "version", version)
    can_launch_early.cache_clear()
    for dependent in (False, True):
        scale, resize = (dataclasses.replace(x, dependent=dependent) for x in (SCALE, RESIZE))
        prepare_scale(8, scale)((SRC, DST, 0, 2))
        prepare_resize(matrix(8), matrix(8), spec=resize)((SRC, DST))
    assert [launch.cluster for launch in driver.launches] == [None, (2, 1, 1)] * 2
    assert [launch.dependent for launch in driver.launches] == [None, None, allowed, allowed]
    assert caplog.text.count("needs a driver for CUDA 12.3") == (not allowed)


def test_maps_are_encoded_once_and_readdressed_only_for_new_addresses(driver):
    launch, before = prepare_resize(matrix(50), matrix(50)), len(driver.maps)
    calls = [(SRC, DST), (SRC, DST + 256), (SRC, DST), (SRC, DST + 256)]
    for addresses in calls:
        launch(addresses)
    seen = [tuple(driver.decode_map(m)["address"] for m in x.args[1:]) for x in driver.launches]
    assert seen == calls
    assert (len(driver.maps) - before, driver.replaced) == (2, 4)


def test_remembered_arguments_are_bounded(driver, monkeypatch):
    monkeypatch.setattr(gpu_launch, "MAX_REMEMBERED", 8)
    launch = prepare_resize(matrix(50), matrix(50))
    for step in range(100):
        launch((SRC + 16 * step, DST))
        assert driver.decode_map(driver.launches[-1].args[1])["address"] == SRC + 16 * step
    assert len(launch.__self__._packed) <= 8


def test_each_launch_goes_to_the_current_stream(driver):
    launch, streams = prepare_resize(matrix(8), matrix(8)), [0, 0x7F12_3456_7890, 0]
    for driver.stream in streams:
        launch((SRC, DST))
    assert [launch.stream for launch in driver.launches] == streams


def test_a_thread_with_no_context_can_prepare_and_launch(driver):
    def work(number):
        prepare_resize(matrix(8), matrix(8))((SRC + 16 * number, DST))
        return driver.thread.contexts, driver.thread.capture_mode

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [([], 0)] * 8
    assert [launch.context for launch in driver.launches] == [100] * 8


def test_another_gpu_is_used_without_changing_the_current_one(driver):
    prepare_resize(matrix(8), matrix(8), index=1)((SRC, DST))
    assert (driver.launches[0].context, driver.thread.contexts) == (101, [100])


def test_empty_tensors_map_to_separate_parts_of_the_scratch(driver):
    prepare_resize(matrix(0), matrix(0))((0, 0))
    maps = [driver.decode_map(data) for data in driver.launches[0].args[1:]]
    assert [(m["address"] - fake_driver.SCRATCH_ADDRESS, m["sizes"]) for m in maps] == [
        (0, (1, 1)),
        (128, (1, 1)),
    ]


def test_a_gpu_that_is_not_hopper_is_named(driver):
    with pytest.raises(DeviceError, match=r"cuda:2 is an sm_80 GPU; .* need a Hopper GPU"):
        prepare_resize(matrix(8), matrix(8), index=2)


def test_the_reason_that_a_kernel_with_peers_leaves_is_logged(driver, caplog):
    prepare_scale(8)
    assert not driver.registered
    for size in (8, 16):
        prepare_scale(size, dataclasses.replace(SCALE, ranks=(1, 2)))
    (mailbox,) = struct.unpack("Q", driver.copied[fake_driver.MAILBOX_VARIABLE])
    assert driver.registered == [mailbox]
    ctypes.memmove(mailbox + 1, b"no luck", 7)
    time.sleep(0.25)
    assert not caplog.messages, "the text is not yet marked as whole"
    ctypes.memset(mailbox, 1, 1)
    for _ in range(100):
        time.sleep(0.1 * (not caplog.messages))
    assert caplog.messages == [
        "TileScale stops scale on cuda:0: no luck. CUDA will report an illegal memory access."
    ]


def test_a_refused_launch_raises(driver):
    driver.launch_status = 701
    with pytest.raises(DeviceError, match="resize failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        prepare_resize(matrix(8), matrix(8))((SRC, DST))
