"""Every use of a private torch name, so that a new torch breaks one file.

The ops import this, so it must import quickly: name Dynamo and Inductor inside functions only.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

# Streams and memory


def raw_stream_getter() -> Callable[[int], int]:
    """A function from a GPU's index to its current CUstream. CPU builds have none."""
    return torch._C._cuda_getCurrentRawStream


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """A function that makes such a tensor, uninitialized, without the dispatcher's cost."""
    guards: Any = torch._C._dynamo.guards
    arguments = (tuple(shape), tuple(strides), dtype)  # A torch.Size would be refused.
    if device.type == "cpu":
        return functools.partial(guards._empty_strided_cpu, *arguments)
    on_current_device: Callable[[], torch.Tensor] = functools.partial(
        guards._empty_strided_cuda, *arguments
    )
    if torch.cuda.device_count() == 1:
        return on_current_device
    current_device, index = torch._C._cuda_getDevice, device.index

    def allocate() -> torch.Tensor:
        if current_device() == index:
            return on_current_device()
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


# The dispatcher

KeySet = torch._C.DispatchKeySet
_Key = torch._C.DispatchKey
_AFTER_AUTOGRAD: KeySet = torch._C._after_autograd_keyset
_AUTOCAST = KeySet(_Key.AutocastCPU) | KeySet(_Key.AutocastCUDA)
_plain_key_sets: dict[int, bool] = {}


def only_backend_remains(keys: KeySet) -> bool:
    """Whether the CPU or CUDA kernel comes next after autograd: no mode, subclass or view bit."""
    bits = keys.raw_repr()
    plain = _plain_key_sets.get(bits)
    if plain is None:
        rest = (keys & _AFTER_AUTOGRAD).remove(_Key.ADInplaceOrView)
        plain = _plain_key_sets[bits] = rest.highestPriorityTypeId() in (_Key.CPU, _Key.CUDA)
    return plain


def call_below_autograd(op: Any, keys: KeySet, *args: object) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _AFTER_AUTOGRAD, *args)


def call_below_autocast(op: Any, *args: object) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*args)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Stop Dynamo from compiling `function`, and all that it calls, after a graph break.

    `torch.compiler.disable` would import Dynamo, and add a wrapper to every call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


# Fake tensors and symbolic sizes


def has_memory(tensor: torch.Tensor) -> bool:
    """False for fake and meta tensors."""
    from torch._subclasses.fake_tensor import is_fake

    return not (tensor.is_meta or is_fake(tensor))


def is_plain_fake(tensor: torch.Tensor) -> bool:
    """False where it stands for a subclass, or for a tensor inside a `torch.func` transform."""
    from torch._subclasses.fake_tensor import FakeTensor

    return type(tensor) is FakeTensor


def is_known(condition: bool | torch.SymBool) -> bool:
    """The condition, or False if it depends on a tensor's data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_expected(condition: bool | torch.SymBool) -> bool:
    """The condition, or True, with a check at run time, if it depends on a tensor's data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import expect_true

    return expect_true(condition)


def is_certain(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds for every value of its sizes. Adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def example_size(size: int | torch.SymInt) -> int | None:
    """The value that a size had when traced, with no guard. None if it depends on data."""
    if isinstance(size, int):
        return size
    hint = size.node.hint
    return None if hint is None else int(hint)


# Inductor

GraphPass = Callable[[fx.Graph], None]


def register_dynamo_backend(name: str, backend: Any) -> None:
    from torch._dynamo import register_backend

    register_backend(backend, name)


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """A mode and options as Inductor's settings, checked as `torch.compile` checks them."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class _KeyedPass:
    """What Inductor calls a CustomGraphPass: one whose `uuid` is part of its cache's key."""

    def __init__(self, run: GraphPass, key: tuple[object, ...] | None) -> None:
        self._run, self._key = run, key

    def __call__(self, graph: fx.Graph) -> None:
        self._run(graph)

    def uuid(self) -> tuple[object, ...] | None:
        return self._key


_JOINT, _POST_GRAD = "joint_custom_pre_pass", "post_grad_custom_pre_pass"


def _with_pass(
    settings: dict[str, Any], hook: str, run: GraphPass, key: str | None
) -> dict[str, Any]:
    """`settings`, with `run` after any pass that the user has set at `hook`."""
    from torch._inductor import config, custom_graph_pass

    keyed = custom_graph_pass.CustomGraphPass
    keyed.register(_KeyedPass)
    theirs = settings.get(hook, getattr(config, hook))
    passes: Any = _KeyedPass(run, (key,) if key else None)
    if theirs and hasattr(custom_graph_pass, "get_custom_graph_passes"):
        passes = [*custom_graph_pass.get_custom_graph_passes(theirs), passes]
    elif theirs:  # Older releases take a single pass.

        def both(graph: fx.Graph) -> None:
            theirs(graph)
            run(graph)

        their_key = theirs.uuid() if isinstance(theirs, keyed) else None
        passes = _KeyedPass(both, (their_key, key) if their_key and key else None)
    return {**settings, hook: passes}


def compile_with_pass(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    settings: dict[str, Any],
    prepare: GraphPass,
    run: GraphPass,
    key: str | None,
) -> Any:
    """Compiles with `prepare` applied before Inductor's patterns, and `run` to each forward and
    backward graph. With no `key`, nothing is cached."""
    from torch._inductor.compile_fx import compile_fx

    settings = _with_pass(_with_pass(settings, _JOINT, prepare, key), _POST_GRAD, run, key)
    return compile_fx(module, inputs, config_patches=settings)


def visit_aten_graphs(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    prepare: GraphPass,
    visit: Callable[[fx.Graph, bool], None],
) -> list[int]:
    """Calls `visit(graph, is_backward)` wherever `compile_with_pass` would run its pass, and
    generates no code. Returns the positions of the inputs that `module` may write to."""
    from torch._functorch import config as autograd_config
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._inductor import compile_fx, config
    from torch._inductor.virtualized import V

    written: list[int] = []

    def stop_after_passes(graph: fx.GraphModule, examples: Any, **facts: Any) -> Any:
        backward = facts.get("is_backward", False)
        if not backward:
            metadata: Any = torch._guards.TracingContext.get().fw_metadata
            writes = [info.mutates_data for info in metadata.input_info]
            if len(writes) != len(inputs):  # Aliased inputs were merged, or subclasses opened.
                writes = [any(writes)] * len(inputs)
            written.extend(position for position, write in enumerate(writes) if write)
        settings = _with_pass(
            {"pattern_matcher": False}, _POST_GRAD, lambda g: visit(g, backward), None
        )
        with config.patch(settings), V.set_fake_mode(torch._guards.detect_fake_mode(examples)):
            compile_fx._recursive_post_grad_passes(graph, facts.get("is_inference", False))
        return make_boxed_func(graph.forward)

    with autograd_config.patch(
        enable_autograd_cache=False,
        enable_remote_autograd_cache=False,
        force_non_lazy_backward_lowering=True,
    ):
        patches = _with_pass({}, _JOINT, prepare, None)
        compile_fx.compile_fx(module, inputs, stop_after_passes, config_patches=patches)
    return written


def lower_to_out_variant(op: Any, out_op: Any, extra: Callable[[fx.Node], list[int]]) -> None:
    """Has Inductor allocate the contiguous result of `op`, and so reuse its memory.

    `op` takes tensors with any strides, and its optional ones come last. `out_op` takes the
    same, and then the numbers that `extra` gives for the node.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.utils import convert_shape_to_inductor
    from torch._inductor.virtualized import V

    def lower(*args: Any, **kwargs: Any) -> Any:
        if V.graph.cpp_wrapper:  # It calls an out variant only through a C function.
            return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
        tensors = [tensor for tensor in (*args, *kwargs.values()) if tensor is not None]
        inputs = [ir.ExternKernel.realize_input(tensor) for tensor in tensors]
        for tensor in inputs:
            # Left flexible, a batch could become the innermost dimension, which costs a copy.
            if isinstance(tensor.get_layout(), ir.FlexibleLayout):
                tensor.freeze_layout()
        result = V.graph.current_node.meta["val"]
        layout = ir.FixedLayout(
            result.device, result.dtype, convert_shape_to_inductor(result.shape)
        )
        absent = [None] * (len(op._schema.arguments) - len(inputs))
        rest = [*absent, *extra(V.graph.current_node)]
        return ir.TensorBox.create(ir.ExternKernelOut(layout, inputs, rest, op_overload=out_op))

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
    lowering.add_needs_realized_inputs(op)


# Dynamo

FUSED_ENCODER_LAYER = torch._transformer_encoder_layer_fwd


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


def pause_gpu(cycles: int) -> None:
    """Keeps the current stream busy, so that the host can queue work behind it."""
    torch.cuda._sleep(cycles)
