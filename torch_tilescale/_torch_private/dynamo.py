"""Dynamo's graphs and state."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

FUSED_ENCODER_LAYER = getattr(torch, "_transformer_encoder_layer_fwd", None)


class Dispatch(NamedTuple):
    """One op as the dispatcher saw it. `arguments` follow its schema, with the defaults."""

    name: str
    arguments: dict[str, Any]
    writes: bool


class _SecondOp(BaseException):
    pass


class _Recorder(TorchDispatchMode):
    def __init__(self, result: object) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.result = result
        self.seen: list[Dispatch] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":  # A fake tensor answers `.device` through the dispatcher.
            return op(*args, **(kwargs or {}))
        schema = op._schema
        arguments = {parameter.name: parameter.default_value for parameter in schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | (kwargs or {})
        self.seen.append(Dispatch(schema.name, arguments, schema.is_mutable))
        count = len(self.result) if isinstance(self.result, tuple) else None
        if len(self.seen) > 1 or len(schema.returns) not in (1, count):
            raise _SecondOp
        return self.result


def dispatched(call: Callable[[], object], result: object) -> tuple[list[Dispatch], object] | None:
    """The ops that `call` asks for, and what it returns. None if it needs more than one.

    The op does not run: `result` is its answer. Composite ops, such as matmul, arrive whole.
    """
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        _Recorder(result) as recorder,
    ):
        try:
            returned = call()
        except _SecondOp:
            return None
    return recorder.seen, returned


def storage_identity(tensor: torch.Tensor) -> int:
    """Equal for the fake tensors that share memory."""
    return int(tensor.untyped_storage()._cdata)


def folded_constant(tensor: torch.Tensor) -> float | None:
    """The number in a fake tensor that was computed from `torch.tensor(number)` alone."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    real = getattr(tensor, "constant", None)
    with unset_fake_temporarily():
        return None if real is None or real.dim() or real.is_complex() else float(real.item())


def rounded(number: float, dtype: torch.dtype) -> float:
    """The number as a tensor of this dtype holds it."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with unset_fake_temporarily():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).real)


def example_number(number: torch.SymInt | torch.SymFloat) -> float | None:
    """The value that it had when traced, with no guard. None if it depends on data."""
    hint = number.node.hint
    return None if hint is None else float(hint)


def switches_gradients(node: fx.Node) -> bool:
    """Whether it turns gradients on or off. Dynamo leaves out a switch that changes nothing."""
    modes = torch.autograd.grad_mode
    switches = torch._C._set_grad_enabled, modes._enter_inference_mode, modes._exit_inference_mode
    return node.target in switches


def watches_gradient(node: fx.Node) -> bool:
    """Whether it sees or changes the gradients of its inputs."""
    return node.target is torch.autograd.grad or "register_hook" in _function_name(node)


def needs_other_derivatives(node: fx.Node) -> bool:
    """Whether it starts forward-mode differentiation, or prepares a double backward."""
    if node.target is torch.autograd.grad:
        return bool((*node.args[4:], node.kwargs.get("create_graph"))[0])
    return _function_name(node) == "_make_dual"


def _function_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def wants_eager_random(settings: Mapping[str, object]) -> bool:
    """Whether Inductor, with these settings over its own, draws the numbers that eager would."""
    from torch._inductor import config

    return bool(settings.get("fallback_random", config.fallback_random))


def is_whole_function(module: fx.GraphModule, function: Callable[..., Any]) -> bool:
    """Whether the graph that Dynamo is compiling holds all of `function`, with no break."""
    reason: Any = module.compile_subgraph_reason
    root = torch._guards.TracingContext.get().traced_code[0]
    return root is function.__code__ and not reason.graph_break


@contextlib.contextmanager
def scratch_dynamo_state() -> Iterator[None]:
    """What is compiled inside neither makes later sizes dynamic nor uses up recompiles.

    Dynamo can only forget a function's graphs all together, so one that had some keeps them all.
    """
    from torch._dynamo import config, convert_frame, eval_frame, pgo

    def compiled_code() -> dict[int, CodeType]:
        seen = (reference() for reference in convert_frame.input_codes.seen)
        return {id(c): c for c in seen if c and eval_frame._debug_get_cache_entry_list(c)}

    before, sizes_seen = compiled_code(), pgo._CODE_STATE
    pgo._CODE_STATE = collections.defaultdict(pgo.CodeState)
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield
    finally:
        pgo._CODE_STATE = sizes_seen
        for identity, code in compiled_code().items():
            if identity not in before:
                torch._C._dynamo.eval_frame.reset_code(code)
