"""Faults planted in a generated GEMM's CUDA must not get past the emulator."""

import re
from dataclasses import replace

import pytest

from tests.lowering.schedule import scheduled_programs as programs
from tests.lowering.schedule.written_schedules import check, plain, subject_of
from torch_tilescale.lowering import pipeline
from torch_tilescale.runtime.emulator import EmulatorDeadlock, EmulatorError
from torch_tilescale.runtime.executable import Executable


@pytest.fixture(scope="module")
def spec():
    program = replace(subject_of(programs.gemm).program, schedule=plain(depth=3, delay=1))
    return pipeline.lower(program, validating=True)


def run(spec, pattern=None, replacement=None):
    if pattern:
        source, count = re.subn(pattern, replacement, spec.source)
        assert count, "the fault was not planted"
        spec = replace(spec, source=source)
    check(subject_of(programs.gemm), Executable(spec), trips=[(20, 0)])


def test_the_kernel_is_right_without_a_fault(spec):
    run(spec)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"ts::wait\(.*_full\[.*;", ""),
        (r"ts::wait\(.*_empty\[.*;", ""),
        (r"ts::wgmma_wait<\d>\(\);", ""),
        (r"(ts::wait\(.*_full\[.*)\);", r"\1 ^ 1);"),
        (r"(mbarrier_init\(.*_empty\[.*, )\d+\);", r"\g<1>1);"),
    ],
    ids=["no full wait", "no empty wait", "no wgmma wait", "reader's parity", "too few arrivals"],
)
def test_a_race_is_reported(spec, pattern, replacement):
    with pytest.raises(EmulatorError, match=r"role '\w+'"):
        run(spec, pattern, replacement)


@pytest.mark.parametrize(
    ("pattern", "replacement", "report"),
    [
        (r"(ts::wait\(.*_empty\[.*)\);", r"\1 ^ 1);", r"waiting on ab.empty\[0\] parity 0"),
        (r"(mbarrier_init\(.*_full\[.*, \d+)\);", r"\1 + 1);", r"ab.full\[0\] .*lacks 1 of"),
    ],
    ids=["writer's parity", "too many arrivals"],
)
def test_a_deadlock_is_reported(spec, pattern, replacement, report):
    with pytest.raises(EmulatorDeadlock, match=report):
        run(spec, pattern, replacement)


def test_a_wrong_swizzle_gives_a_wrong_result(spec):
    with pytest.raises(AssertionError, match="wrong at n=20"):
        run(spec, r"matrix_descriptor<64,", "matrix_descriptor<32,")
