import io
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from torch_tilescale.runtime import building

CUDA = torch.device("cuda")


def build(monkeypatch, sources, work):
    monkeypatch.setattr(building, "_builder", lambda device: lambda spec: work(spec.source))
    specs = (source and SimpleNamespace(source=source) for source in sources)
    building.build_together(specs, len(sources), CUDA, "Building")


def test_distinct_kernels_build_at_the_same_time(monkeypatch):
    all_started, built = threading.Barrier(3, timeout=30), []
    build(
        monkeypatch,
        ["a", "b", "a", None, "c"],
        lambda name: (all_started.wait(), built.append(name)),
    )
    assert sorted(built) == ["a", "b", "c"]


def test_a_failed_build_is_raised(monkeypatch):
    with pytest.raises(ValueError, match="'b'"):
        build(monkeypatch, ["1", "b", "2"], int)


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_a_bar(monkeypatch, terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(building, "_SECONDS_BEFORE_BAR", 0)
    build(monkeypatch, ["1", "2"], int)
    assert ("Building" in stream.getvalue() and "0/2" in stream.getvalue()) == terminal
