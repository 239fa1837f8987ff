import pytest

import torch_tilescale.language as T
from torch_tilescale.lowering.errors import ScheduleError

NUMBERS = {
    "warps_lo": lambda v: T.WSRole("r", warps_lo=v, warps_hi=4),
    "warps_hi": lambda v: T.WSRole("r", warps_lo=0, warps_hi=v),
    "max_nreg": lambda v: T.WSRole("r", warps_lo=0, warps_hi=4, max_nreg=v),
    "teams": lambda v: T.WSRole("r", warps_lo=0, warps_hi=4, teams=v),
    "depth": lambda v: T.WSPipeline("p", ["a"], depth=v),
    r"wait\('p'\): stage": lambda v: T.WSSync.consumer_wait("p", stage=v),
    "delay": lambda v: T.WSSync.consumer_release("p", delay=v),
    "turn's stage": lambda v: T.WSTurn.take(stage=v),
    "'op': stage": lambda v: T.WSOpRef("op", stage=v),
    "panel": lambda v: T.WSGrid(panel=v),
    "panel_axis": lambda v: T.WSGrid(panel_axis=v),
    "cluster": lambda v: T.WSGrid(cluster=v),
    "cluster_axis": lambda v: T.WSGrid(cluster_axis=v),
    "num_warps": lambda v: T.WSSchedule(v, [], [], []),
    "store_depth": lambda v: T.WSSchedule(4, [], [], [], store_depth=v),
}

MISTAKES = {
    "num_warps is 6; it must be a multiple of 4": lambda: T.WSSchedule(6, [], [], []),
    "num_warps is 0": lambda: T.WSSchedule(0, [], [], []),
    "warps_hi is 2; it must be an integer from 3": lambda: T.WSRole("r", warps_lo=2, warps_hi=2),
    "is 100; .* of 8": lambda: T.WSRole("r", warps_lo=0, warps_hi=1, max_nreg=100),
    "4 warps do not form 3 equal teams": lambda: T.WSRole("r", warps_lo=0, warps_hi=4, teams=3),
    "A role's name is ''": lambda: T.WSRole("", warps_lo=0, warps_hi=4),
    "depth is 0": lambda: T.WSPipeline("p", ["a"], depth=0),
    "buffers must be a list": lambda: T.WSPipeline("p", [], depth=1),
    "An operation's id is ''": lambda: T.WSScope("k", {"r": [""]}),
    "a role's name is 3": lambda: T.WSScope("k", {3: ["op"]}),
    "it needs a list of ids": lambda: T.WSScope("k", {"r": "op"}),
    "it must be a WSSyncKind": lambda: T.WSSync("wait", "p"),
    "delay is 1": lambda: T.WSSync(T.WSSyncKind.CONSUMER_WAIT, "p", delay=1),
    "takes is 'yes'": lambda: T.WSTurn("yes"),
    "it must be a list of WSRole": lambda: T.WSSchedule(4, ["r"], [], []),
    "it must be a bool": lambda: T.WSGrid(persistent=1),
}


def refused_here(build, message, *arguments):
    with pytest.raises(ScheduleError, match=message) as caught:
        build(*arguments)
    (where,) = caught.value.locations
    assert (where.file, where.line) == (__file__, build.__code__.co_firstlineno)


@pytest.mark.parametrize("field", NUMBERS)
def test_a_number_must_be_an_integer_in_range(field):
    for value in (-1, -8, 2**31, 2**64, 10**5000, 0.0, 1.0, False, "1"):
        refused_here(NUMBERS[field], f"{field}.* is .*; it must be", value)


@pytest.mark.parametrize("message", MISTAKES)
def test_a_constructor_refuses_a_mistake_at_its_line(message):
    refused_here(MISTAKES[message], message)


def test_a_role_has_the_usual_attributes():
    role = T.WSRole("r", warps_lo=4, warps_hi=12, max_nreg=232)
    assert (role.name, role.warp_lo, role.warp_hi, role.max_nreg) == ("r", 4, 12, 232)
