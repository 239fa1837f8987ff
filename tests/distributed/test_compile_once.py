"""One rank builds, whatever their number, and no mistake leaves another waiting."""

import contextlib
import datetime
import os
import tempfile
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import Ranks

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.runtime import cache, tuning

BINARIES = ("cubin", "emulator-kernel")


def scaling(factor=3, tile=128, room=128):
    @T.prim_func
    def scale(x: T.Tensor((512, 128), T.float32), y: T.Tensor((512, 128), T.float32)):
        with T.Kernel(1):
            rows = T.alloc_shared((tile, room), T.float32)
            for k in T.Pipelined(512 // tile):
                T.copy(x[k * tile, 0], rows)
                for i, j in T.Parallel(tile, 128):
                    y[k * tile + i, j] = rows[i, j] * factor

    return scale


def assert_scales(kernel, factor=3):
    x = torch.randn(512, 128, device="cuda" if torch.cuda.is_available() else "cpu")
    assert torch.equal(kernel(x), x * factor)


@contextlib.contextmanager
def counted_builds(folder):
    """The kinds of entries that this rank works out for itself, with its cache in `folder`."""
    built, cached = [], cache.cached

    def counting(kind, key, build):
        def work():
            built.append(kind)
            return build()

        return cached(kind, key, build if getattr(build, "__name__", "") == "copy" else work)

    with mock.patch.dict(os.environ, TILESCALE_CACHE_DIR=folder):
        with mock.patch.object(cache, "cached", counting):
            yield built


def builds(root, members, shared_folder):
    group = dist.new_group(members) if members else None
    if members and dist.get_rank() not in members:
        return None
    with tempfile.TemporaryDirectory() as own, counted_builds(shared_folder or own) as built:
        options = {"compile_once": True, "compile_group": group, "compile_root": root}
        assert_scales(ts.jit(scaling, out_idx=1, **options)())
    return sum(kind in BINARIES for kind in built), "kernel" in built


@pytest.mark.parametrize("disk", ["shared", "apart"])
def test_only_the_root_builds(two_ranks, disk, tmp_path):
    folder = str(tmp_path) if disk == "shared" else None
    assert two_ranks.run(builds, 1, None, folder) == [(0, False), (1, True)]


def test_four_ranks_and_a_subgroup(four_ranks):
    idle, root = (0, False), (1, True)
    assert four_ranks.run(builds, 0, None, None) == [root, idle, idle, idle]
    assert four_ranks.run(builds, 1, [1, 3], None) == [None, idle, None, root]


def mistaken(mistake):
    rank = dist.get_rank()
    if mistake == "trace":
        return ts.jit(lambda: scaling(tile=128 // rank), compile_once=True)()
    program = {"program": scaling(rank + 2), "size": scaling(tile=512)}.get(mistake) or scaling()
    options = {
        "outside": {"compile_root": 2 * rank},
        "roots": {"compile_root": rank},
        "option": {"autotune": "yes" if rank else False},
    }
    return ts.compile(program, compile_once=True, **options.get(mistake, {}))


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        ("size", "ResourceError", "shared memory"),
        ("trace", "ZeroDivisionError", "by zero"),
        ("option", "ArgumentError", "autotune is 'yes'"),
        ("program", "ArgumentError", "on rank 1 of the group, program scale_kernel differs"),
        ("outside", "ArgumentError", "compile_root is 2; it must be from 0 to 1"),
        ("roots", "ArgumentError", "compile_root is 1, and on rank 0 it is 0"),
    ],
)
def test_every_rank_raises_the_same_error(two_ranks, mistake, kind, words):
    first, second = two_ranks.outcomes(mistaken, mistake)
    assert first.kind == second.kind == kind
    assert first.message == second.message and words in first.message


def tuned_schedule():
    timed = []

    def last_wins(calls, *_):
        timed.append(len(calls))
        return {name: 100.0 - place for place, name in enumerate(calls)}

    with tempfile.TemporaryDirectory() as own, counted_builds(own) as built:
        with mock.patch.multiple(tuning, _why_not_time=lambda _: None, _time=last_wins):
            kernel = ts.compile(scaling(), 1, autotune=2, compile_once=True, compile_root=1)
            default = repr(kernel.schedule)
            assert_scales(kernel)
    assert repr(kernel.schedule) != default
    return repr(kernel.schedule), timed, sum(kind in BINARIES for kind in built)


def test_the_root_times_the_schedules(two_ranks):
    (first, *other), (second, *root) = two_ranks.run(tuned_schedule)
    assert first == second and other == [[], 0] and root == [[2], 2]


def tuned_config():
    checked = []

    def check(found, expected):
        checked.append(dist.get_rank())
        assert len(checked) > 1

    configs = [{"tile": 512}, {"tile": 128}, {"tile": 64}]
    tune = ts.autotune(
        configs=configs, ref_prog=lambda x: x * 3, manual_check_prog=check, warmup=0, rep=0
    )
    kernel = tune(ts.jit(scaling, out_idx=1, compile_once=True))()
    assert_scales(kernel)
    return kernel.config, kernel.latency, checked


def test_the_root_chooses_the_config(two_ranks):
    root, other = two_ranks.run(tuned_config)
    assert root[0] == {"tile": 64} and root[:2] == other[:2]
    assert (root[2], other[2]) == ([0, 0], [])


def with_other_results():
    ts.compile(scaling(), out_idx=dist.get_rank() or None, compile_once=True)


def in_another_collective():
    if dist.get_rank():
        return dist.all_gather_object([None, None], (0, "a", "tuple", "too"))
    return ts.compile(scaling(), compile_once=True)


def test_ranks_that_are_out_of_step(two_ranks):
    assert all("or its options do" in x.message for x in two_ranks.outcomes(with_other_results))
    assert "rank 1 is in another collective" in two_ranks.outcomes(in_another_collective)[0].message


def with_a_lost_root(hangs):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    stop = (lambda *_: time.sleep(6)) if hangs else (lambda *_: os._exit(1))
    with mock.patch("torch_tilescale.runtime.compiling._build", stop):
        ts.compile(scaling(), compile_once=True, compile_group=group)


def test_the_others_stop_if_the_root_hangs_or_dies():
    with Ranks(2) as ranks:
        ranks.run(builds, 0, None, os.environ["TILESCALE_CACHE_DIR"])
        for hangs in (True, False):
            _, other = ranks.outcomes(with_a_lost_root, hangs)
            assert other.kind == "BuildError" and "the root did not answer" in other.message


def through_the_backend(folder):
    a = torch.randn(24 + dist.get_rank(), 32, dtype=torch.bfloat16)
    refuse = mock.Mock(side_effect=AssertionError)
    dist.barrier()
    with counted_builds(folder) as built:
        with mock.patch.multiple(dist, all_gather_object=refuse, broadcast_object_list=refuse):
            torch.testing.assert_close(
                torch.compile(lambda a: a @ a.T[:, :24], backend="tilescale")(a), a @ a.T[:, :24]
            )
    return built.count("emulator-kernel")


def test_under_torch_compile_a_file_lock_gives_one_build(two_ranks, tmp_path):
    assert sum(two_ranks.run(through_the_backend, str(tmp_path))) == 1


def test_with_no_process_group_it_is_an_ordinary_compile():
    assert_scales(ts.compile(scaling(), 1, compile_once=True, compile_root=5))
