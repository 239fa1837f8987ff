"""Builds a graph's kernels together. At its first call they would be built one after another."""

import torch
from torch import fx

from torch_tilescale._torch_private import depends_on_data
from torch_tilescale.backend.candidate import Call, Candidate
from torch_tilescale.runtime.building import build_together


class Kernels:
    """The main kernel of each operation that is taken, at the sizes that it was traced with.
    Where a size depends on data, the kernel is not known before the call."""

    def __init__(self) -> None:
        self._calls: dict[torch.device, dict[str, Call]] = {}

    def add(self, candidate: Candidate) -> None:
        """Before its nodes are replaced."""
        assert isinstance(candidate.offer, Call)
        operands = (each.meta.get("val") for n in candidate.nodes for each in n.all_input_nodes)
        is_known = not any(isinstance(x, torch.Tensor) and depends_on_data(x) for x in operands)
        if is_known and candidate.device.type in ("cpu", "cuda"):
            self._calls.setdefault(candidate.device, {})[_likeness(candidate)] = candidate.offer

    def build(self) -> None:
        for device, calls in self._calls.items():
            kernels = (call.kernel() for call in calls.values())
            build_together(kernels, len(calls), device, "Building TileScale's kernels")


def _likeness(candidate: Candidate) -> str:
    """The same for the operations of identical layers."""

    def layout(node: fx.Node) -> str:
        found = node.meta.get("val")
        if not isinstance(found, torch.Tensor):
            return ""
        return f"{found.dtype} {found.shape} {found.stride()}"

    return repr([(node.target, fx.map_arg(node.args, layout)) for node in candidate.nodes])
