"""What `torch.compile(..., backend="tilescale")` calls."""

import functools
import importlib.metadata
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch_tilescale._torch_private import inductor
from torch_tilescale.backend.dynamo_pass import take_before_autograd
from torch_tilescale.backend.graph_pass import cache_key, log_decision, take_operations
from torch_tilescale.backend.joint_pass import prepare_graph
from torch_tilescale.backend.policy import Policy

NAME = "tilescale"

_log = logging.getLogger(__name__)
_notices_given: set[str] = set()


class Backend:
    """Inductor, with passes that hand TileScale the operations that it takes."""

    __name__ = NAME

    def __call__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[object],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
    ) -> Any:
        policy, inductor_options = Policy.from_options(mode, options or {})
        _notify_if_all_is_left(graph, policy)
        settings = inductor.inductor_settings(mode, inductor_options)
        take_before_autograd(graph, policy, log_decision, settings)
        run = functools.partial(take_operations, policy=policy)
        return inductor.compile_with_pass(
            graph, inputs, settings, prepare_graph, run, cache_key(policy)
        )

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        inductor.reset_cuda_graphs()


backend = Backend()


def register() -> None:
    """Gives torch the backend's name, in a checkout that is not installed."""
    # Where the entry point exists, torch registers what it loads, and refuses a name twice.
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        inductor.register_dynamo_backend(NAME, backend)


def _notify_if_all_is_left(graph: fx.GraphModule, policy: Policy) -> None:
    # The pass cannot do this: it does not run when Inductor finds the graph in its cache.
    values = (node.meta.get("example_value") for node in graph.graph.nodes)
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    reasons = [policy.why_not_on(device) for device in sorted(devices, key=str)]
    if reasons and all(reasons) and (reason := reasons[-1]) and reason not in _notices_given:
        _notices_given.add(reason)
        _log.warning("TileScale leaves a graph to Inductor: %s.", reason)
