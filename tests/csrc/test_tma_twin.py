"""Boxes are dumped from shared memory, or filled there, by threads, so the layout is on view."""

import math

import pytest
import torch

from tests.csrc.handwritten import edited, make_spec, param, run
from torch_tilescale.lowering.launch import PointerArg, TensorMapArg
from torch_tilescale.runtime.emulator import EmulatorError

LOAD = """
extern "C" __global__ void __launch_bounds__(128, 1) kernel(const __grid_constant__ CUtensorMap x, uchar* dump) {
  const int thread = ts::thread_index(), block = ts::block_index();
  uchar* const tile = buffer + OFFSET;
  if (thread == 0) {
    ts::mbarrier_init(BARRIER(full, 0), 1);
    ts::fence_barrier_init();
    ts::expect_bytes(BARRIER(full, 0), RECEIVERS >> block & 1 ? BYTES : 0);
    ts::arrive(BARRIER(full, 0));
  }
  ts::cluster_arrive(); ts::cluster_wait();
  if (thread == 0 && block == 0) {
    if (RECEIVERS == 1) ts::tma_load(tile, uint64_t(&x), BARRIER(full, 0), ORIGIN);
    else ts::tma_load_multicast(tile, uint64_t(&x), BARRIER(full, 0), RECEIVERS, ORIGIN);
  }
  ts::wait(BARRIER(full, 0), 0);
  for (int i = thread; i < BYTES && RECEIVERS >> block & 1; i += 128) dump[block * BYTES + i] = tile[i];
  ts::cluster_arrive_relaxed(); ts::cluster_wait();
}
"""

STORE = """
extern "C" __global__ void __launch_bounds__(128, 1) kernel(const __grid_constant__ CUtensorMap x, const uchar* image) {
  for (int i = ts::thread_index(); i < BYTES; i += 128) buffer[i] = image[i];
  ts::fence_proxy_async();
  ts::sync_block();
  if (ts::thread_index() == 0) {
    ts::tma_store(buffer, uint64_t(&x), ORIGIN);
    ts::tma_store_commit();
    ts::tma_store_wait_read<0>();
  }
}
"""


def numbered(*shape, dtype=torch.int16):
    return torch.arange(1, math.prod(shape) + 1).to(dtype).reshape(shape)


def window(x, box, origin):
    """Zero-pads `x` on every side, and returns that with the view of it that the box covers."""
    padded = torch.nn.functional.pad(x, [size for size in reversed(box) for _ in range(2)])
    return padded, padded[
        tuple(slice(at + size, at + 2 * size) for at, size in zip(origin, box, strict=True))
    ]


def swizzled(tile, swizzle, offset=0):
    data = tile.contiguous().view(torch.uint8).flatten()
    address = offset + torch.arange(len(data))
    return data[(address ^ (address >> 7 & swizzle // 16 - 1) << 4) - offset] if swizzle else data


def with_origin(text, origin):
    return f"#define ORIGIN {', '.join(map(str, reversed(origin)))}\n{text}"


def load(device, x, box, origin, swizzle=0, *, offset=0, cluster=1, receivers=1, text=LOAD):
    size = math.prod(box) * x.element_size()
    dump = torch.zeros(cluster, size, dtype=torch.uint8)
    spec = make_spec(
        with_origin(text, origin),
        [param("x", x), param("dump", dump, written=True)],
        [TensorMapArg("x", box, swizzle), PointerArg("dump")],
        threads=128,
        blocks=cluster,
        cluster=cluster,
        shared={"buffer": size + 1024, "full": 8},
        BYTES=size,
        OFFSET=offset,
        RECEIVERS=receivers,
    )
    return run(spec, device, x, dump)[1]


def store(device, x, tile, origin, swizzle=0, text=STORE):
    image = swizzled(tile, swizzle)
    spec = make_spec(
        with_origin(text, origin),
        [param("x", x, written=True), param("image", image)],
        [TensorMapArg("x", tuple(tile.shape), swizzle), PointerArg("image")],
        threads=128,
        shared={"buffer": len(image)},
        BYTES=len(image),
    )
    return run(spec, device, x, image)[0]


LOADS = {
    "plain": ((40, 96), (16, 24), (3, 8), 0, 0),
    "swizzle 32": ((40, 96), (16, 16), (3, 8), 32, 0),
    "swizzle 64": ((40, 96), (16, 32), (3, 8), 64, 0),
    "swizzle 128": ((40, 96), (16, 64), (3, 8), 128, 0),
    "swizzle follows the address": ((40, 96), (16, 64), (3, 8), 128, 384),
    "over the far corner": ((40, 96), (16, 64), (33, 72), 128, 0),
    "over the near corner": ((40, 96), (16, 64), (-5, -24), 128, 0),
    "wholly outside": ((40, 96), (16, 64), (40, 0), 128, 0),
    "rank 1, ending inside a chunk": ((77,), (64,), (40,), 0, 0),
    "rank 3 clips each dimension": ((3, 5, 32), (2, 8, 32), (1, 2, 0), 64, 0),
    "rank 5": ((2, 3, 2, 5, 16), (2, 2, 2, 4, 8), (1, 1, 0, 3, 8), 0, 0),
}


@pytest.mark.parametrize(("shape", "box", "origin", "swizzle", "offset"), LOADS.values(), ids=LOADS)
def test_load(device, shape, box, origin, swizzle, offset):
    x = numbered(*shape)
    dump = load(device, x, box, origin, swizzle, offset=offset)
    assert torch.equal(dump[0], swizzled(window(x, box, origin)[1], swizzle, offset))


def test_multicast_reaches_the_blocks_in_its_mask(device):
    x = numbered(16, 32, dtype=torch.float32)
    dump = load(device, x, (8, 32), (4, 0), 128, cluster=4, receivers=0b1101)
    tile = swizzled(x[4:12], 128)
    assert torch.equal(dump, torch.stack([tile, torch.zeros_like(tile), tile, tile]))


@pytest.mark.parametrize(
    ("swizzle", "origin"),
    [(0, (0, 2, 8)), (32, (0, 2, 8)), (64, (1, 15, 72)), (128, (0, 13, 56)), (128, (2, 0, 0))],
)
def test_store_drops_what_is_outside(device, swizzle, origin):
    x, tile = numbered(2, 20, 88), -numbered(1, 16, swizzle // 2 or 40)
    padded, covered = window(x, tile.shape, origin)
    covered.copy_(tile)
    expected = padded[tuple(slice(size, -size) for size in tile.shape)]
    assert torch.equal(store(device, x, tile, origin, swizzle), expected)


@pytest.mark.parametrize(
    ("origin", "options", "message"),
    [
        ((0, 4), {}, "innermost coordinate 4, and 2-byte elements"),
        ((0, 0, 0), {}, "3 coordinates to a map of rank 2"),
        ((0, 0), {"offset": 64}, r"aligned to 128 bytes, and buffer \(byte 64\) is not"),
        ((0, 0), {"offset": 2048}, "uses 1024 bytes at byte 2048 of shared memory, which has 2056"),
        ((0, 0), {"cluster": 2, "receivers": 0b101}, "targets rank 2 in a cluster of 2"),
        (
            (0, 0),
            {
                "text": edited(
                    LOAD, "ts::tma_load(tile, uint64_t(&x)", "ts::tma_load(tile, uint64_t(dump)"
                )
            },
            "not a tensor map",
        ),
        (
            (0, 0),
            {"text": edited(LOAD, "ts::wait(BARRIER(full, 0), 0);", "")},
            "reads buffer .* a TMA load is still writing",
        ),
        (
            (0, 0),
            {"text": edited(LOAD, "ts::wait(BARRIER(full, 0), 0);", "return;")},
            "exits while a TMA load is still writing buffer",
        ),
        (
            (0, 0),
            {
                "cluster": 2,
                "receivers": 0b11,
                "text": edited(
                    LOAD,
                    "ts::cluster_arrive(); ts::cluster_wait();",
                    "if (block) return; ts::cluster_arrive(); ts::cluster_wait();",
                ),
            },
            "tma_load_multicast targets block 1, which has exited",
        ),
    ],
)
def test_faulty_load(origin, options, message):
    with pytest.raises(EmulatorError, match=message):
        load("cpu", numbered(16, 64), (8, 64), origin, **options)


@pytest.mark.parametrize(
    ("origin", "removed", "message"),
    [
        ((-1, 0), None, "coordinate -1"),
        ((0, 0), "ts::fence_proxy_async();", "a TMA store reads buffer .* no fence_proxy_async"),
        ((0, 0), "ts::sync_block();", "writes buffer .* a TMA store is still reading"),
        ((0, 0), "ts::tma_store_commit();", "exits while a TMA store is still reading buffer"),
    ],
)
def test_faulty_store(origin, removed, message):
    text = edited(STORE, removed, "") if removed else STORE
    with pytest.raises(EmulatorError, match=message):
        store("cpu", numbered(16, 64), numbered(8, 64), origin, text=text)
