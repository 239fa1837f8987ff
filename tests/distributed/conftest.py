import pytest
from distributed.ranks import Ranks

ONE_CARD = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}


@pytest.fixture(scope="module")
def two_ranks():
    with Ranks(2, {"TILESCALE_EMULATE": "1", **ONE_CARD}) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four_ranks():
    with Ranks(4, {"TILESCALE_EMULATE": "1", **ONE_CARD}) as ranks:
        yield ranks
