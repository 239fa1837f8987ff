"""`custom_op`: a user's kernel as a torch op, with what torch must know read from its program."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from torch_tilescale import _torch_private
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.runtime.autotuner import Tuned
from torch_tilescale.runtime.compiling import compile
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.jit import Jitted, jit
from torch_tilescale.runtime.kernel import Kernel
from torch_tilescale.runtime.op_forms import EagerForm, KernelForm
from torch_tilescale.runtime.peers import NOT_IN_A_GRAPH

_Function = Callable[..., Any]


def custom_op(
    name: str,
    *,
    backward: _Function | None = None,
    setup_context: _Function | None = None,
    example: Mapping[str, Any] | None = None,
    **options: Any,
) -> Callable[[Any], Any]:
    """Registers a kernel as the op `name`, such as "mylib::norm". It marks a function that is
    itself a kernel, a `T.prim_func` or a compiled kernel, and takes `compile`'s options.

    `backward(ctx, *grads)` finds `ctx.inputs` and `ctx.output`, and returns the gradients of the
    first few arguments. With `setup_context`, both are as in `torch.library.register_autograd`.
    A function is traced once now, to see what it writes and returns; `example` gives that trace
    its constants and compile-time arguments.
    """
    parts = name.split("::") if isinstance(name, str) else ()
    if len(parts) != 2 or not all(part.isascii() and part.isidentifier() for part in parts):
        raise ArgumentError(f"custom_op's name is {name!r}; it must be like 'mylib::norm'.")
    if setup_context and not backward:
        raise ArgumentError(f"{name} has a setup_context, so it needs a backward.")

    def register(kernel: Any) -> Any:
        form = _form(name, kernel, example, options)
        if backward and form.written:
            raise ArgumentError(
                f"{name} writes its argument {form.written[0]}, and torch takes a backward only "
                "for an op that writes none. Return a new tensor instead."
            )

        def run(*args: Any) -> Any:
            kernel, values = form.launch(args)
            for place in kernel._interface.read_densely:
                values[place] = values[place].contiguous()
            return _as_torch_returns(kernel(*values))

        def fake(*args: Any) -> Any:
            interface, values = form.outline(args)
            if interface.orders_ranks and _torch_private.is_tracing():
                # At this kind of error, Dynamo breaks the graph.
                raise NotImplementedError(f"{name}: {NOT_IN_A_GRAPH}")
            return _as_torch_returns(interface.fake_results(values))

        _torch_private.hide_from_dynamo(run)
        run.__doc__ = inspect.getdoc(getattr(kernel, "__wrapped__", None))
        op = torch.library.custom_op(
            name,
            run,
            mutates_args=form.written,
            schema=form.schema,
            tags=(torch.Tag.needs_exact_strides,),
        )
        op.register_fake(fake)
        if backward and setup_context:
            op.register_autograd(backward, setup_context=setup_context)
        elif backward:
            op.register_autograd(_with_saved(backward), setup_context=_save_all)
        return op

    return register


def _form(
    name: str, kernel: Any, example: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> EagerForm | KernelForm:
    if isinstance(kernel, Program):
        kernel = compile(kernel, **options)
    elif inspect.isfunction(kernel):
        kernel = jit(kernel, **options)
    elif options:
        raise ArgumentError(f"{name}: give {min(options)} to the `jit` or `compile` below it.")
    if isinstance(kernel, Kernel):
        return KernelForm(name, kernel)
    if isinstance(kernel, Jitted | Tuned):
        return EagerForm(name, kernel, example or {})
    raise ArgumentError(f"custom_op was given {kernel!r}; it needs a kernel or a tile program.")


def _as_torch_returns(results: Any) -> Any:
    return tuple(results) if isinstance(results, list) else results


def _save_all(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.several = isinstance(output, tuple)
    ctx.others = [None if isinstance(value, torch.Tensor) else value for value in inputs]
    tensors = [value if isinstance(value, torch.Tensor) else None for value in inputs]
    ctx.save_for_backward(*tensors, *(output if ctx.several else [output]))


def _with_saved(backward: _Function) -> _Function:
    def run(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved, count = ctx.saved_tensors, len(ctx.others)
        pairs = zip(saved[:count], ctx.others, strict=True)
        # Its own object, since an output kept on `ctx` would never be freed.
        seen = SimpleNamespace(
            inputs=tuple(other if tensor is None else tensor for tensor, other in pairs),
            output=saved[count:] if ctx.several else saved[count],
            needs_input_grad=(*ctx.needs_input_grad, *[False] * count)[:count],
        )
        found = backward(seen, *grads)
        found = tuple(found) if isinstance(found, tuple | list) else (found,)
        return found + (None,) * (count - len(found))

    return run
