"""What a caller gives a traced function and gets back, and the tensors made in between."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tilescale import _torch_private
from torch_tilescale.language.procedure import Procedure
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import Buffer, Invoke, Stmt
from torch_tilescale.lowering.ir.peers import Exchange
from torch_tilescale.lowering.launch import ScalarParam, TensorParam
from torch_tilescale.lowering.sizes import evaluate, names_in
from torch_tilescale.runtime.binding import Layout, check_kind, checked_sizes
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.executable import common_device, dtype_name, layout_of, plain_tensor
from torch_tilescale.runtime.scalars import to_bits

Completer = Callable[[Sequence[object]], list[Any]]


class Interface:
    """`params` are the launches' own. A caller passes those at `inputs`, and gets those at
    `results`. `sizing` are the places among the inputs of numbers that serve as sizes.
    `orders_ranks` is whether it signals another rank, or waits for one's signal."""

    def __init__(self, procedure: Procedure, out_idx: int | Sequence[int] | None) -> None:
        self.name, self._sources = procedure.name, procedure.made
        written = set().union(*(walk.writes(launch.body) for launch in procedure.launches))
        statements = [stmt for launch in procedure.launches for stmt in walk.walk(launch.body)]
        self.orders_ranks = any(map(_orders_ranks, statements))
        written |= {stmt.filled.name for stmt in statements if isinstance(stmt, Exchange)}
        written |= {source for name in written if (source := procedure.made.get(name))}
        self.params = tuple(_parameter(procedure, param, written) for param in procedure.params)
        self._places = {param.name: index for index, param in enumerate(self.params)}
        outputs = _outputs(procedure, out_idx)
        self.results = procedure.returned or outputs
        self._made = [*outputs, *(self._places[name] for name in procedure.made)]
        self._given = [index for index in range(len(self.params)) if index not in self._made]
        given = [self.params[index] for index in self._given]
        self.inputs = tuple(replace(p, name=procedure.spelled.get(p.name, p.name)) for p in given)
        sizes = {size.name for size in procedure.sizes}
        self.sizing = [place for place, param in enumerate(given) if param.name in sizes]
        self._check_allocatable()

    def _check_allocatable(self) -> None:
        known = {self.inputs[place].name for place in self.sizing}
        for param in self.inputs:
            if isinstance(param, TensorParam):
                known.update(n for n in param.shape + param.strides if isinstance(n, str))
        for param in self.params:
            if isinstance(param, TensorParam):
                needed = set().union(*map(names_in, param.shape + param.strides))
                if unknown := needed - known:
                    raise ArgumentError(
                        f"{self.name} cannot work out the shape of {param.name}: no tensor that "
                        f"it is given has the size {min(unknown)}."
                    )

    def check_count(self, args: Sequence[object]) -> None:
        if len(args) != len(self.inputs):
            raise ArgumentError(
                f"{self.name} was given {len(args)} arguments; it takes {len(self.inputs)}: "
                f"{', '.join(param.name for param in self.inputs)}."
            )

    def check(self, args: Sequence[Any]) -> tuple[dict[str, int], torch.device]:
        """The run-time sizes and the device, or an ArgumentError."""
        self.check_count(args)
        tensors, scalars = {}, {}
        for place, (param, value) in enumerate(zip(self.inputs, args, strict=True)):
            if isinstance(param, TensorParam):
                tensors[param.name] = plain_tensor(self.name, param, value)
                continue
            to_bits(f"{self.name}: {param.name}", value, param.dtype)
            if place in self.sizing:
                if value < 0:
                    raise ArgumentError(
                        f"{self.name}: {param.name} is {value}; as a size, it cannot be negative."
                    )
                scalars[param.name] = int(value)
        device = common_device(self.name, tensors) if tensors else default_device()
        layouts = {name: layout_of(tensor) for name, tensor in tensors.items()}
        return checked_sizes(self.name, self.inputs, layouts, scalars), device

    def completer(self, sizes: Mapping[str, int], device: torch.device) -> Completer:
        """Gives a value for each of `params`, from arguments that have these sizes."""
        allocators, views = [], []
        for index in self._made:
            layout = self._layout(param := self.params[index], sizes)
            if source := self._sources.get(param.name):
                views.append((index, layout, source))
            else:
                allocators.append((index, _torch_private.allocator(*layout, device)))

        def complete(args: Sequence[object]) -> list[Any]:
            values: list[Any] = [None] * len(self.params)
            for index, value in zip(self._given, args, strict=True):
                values[index] = value
            for index, allocate in allocators:
                values[index] = allocate()
            for index, (shape, _, dtype), source in views:
                tensor = values[self._places[source]]
                flat = self._memory(self.params[index], math.prod(shape), source, tensor)
                values[index] = flat.view(dtype).view(shape)
            return values

        return complete

    def _layout(self, param: Any, sizes: Mapping[str, Any]) -> tuple[Any, Any, torch.dtype]:
        shape, strides = (
            tuple(evaluate(n, sizes) for n in p) for p in (param.shape, param.strides)
        )
        if not all(_torch_private.is_expected(size >= 0) for size in shape):
            raise ArgumentError(f"{self.name}: these sizes give {param.name} the shape {shape}.")
        return shape, strides, getattr(torch, param.dtype)

    def _memory(self, view: Any, count: int, name: str, source: torch.Tensor) -> torch.Tensor:
        """The bytes at the start of `source` that `count` elements of `view` take."""
        width = getattr(torch, view.dtype).itemsize
        if not source.is_contiguous() or source.storage_offset() * source.element_size() % width:
            problem = f"must be contiguous, and start on a multiple of {width} bytes"
        elif (held := source.numel() * source.element_size()) < count * width:
            problem = f"has {held} bytes, and that needs {count * width}"
        else:
            return source.detach().view(-1).view(torch.uint8)[: count * width]
        raise ArgumentError(f"{self.name}: {view.name} is a view of {name}, which {problem}.")

    def returned(self, values: Sequence[object]) -> Any:
        return _one_or_all([values[index] for index in self.results])

    def fake_results(self, args: Sequence[Any]) -> Any:
        """What a call would return, for tensors with no memory and perhaps symbolic sizes."""
        self.check_count(args)
        sizes = {self.inputs[place].name: args[place] for place in self.sizing}
        pairs = zip(self.inputs, args, strict=True)
        tensors = [(p, value) for p, value in pairs if isinstance(p, TensorParam)]
        for param, tensor in tensors:
            layout = Layout(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride())
            check_kind(self.name, param, layout)
            entries = zip(param.shape + param.strides, layout.shape + layout.strides, strict=True)
            sizes = {name: size for name, size in entries if isinstance(name, str)} | sizes
        for param, tensor in tensors:
            for dim, size in enumerate(param.shape):
                if not _torch_private.is_expected(tensor.shape[dim] == evaluate(size, sizes)):
                    raise ArgumentError(
                        f"{self.name}: {param.name} has shape {tuple(tensor.shape)}; its dimension "
                        f"{dim} must be {evaluate(size, sizes)}."
                    )
        device = tensors[0][1].device if tensors else default_device()
        layouts = (self._layout(self.params[index], sizes) for index in self.results)
        return _one_or_all(
            [torch.empty_strided(*both, dtype=dtype, device=device) for *both, dtype in layouts]
        )

    @functools.cached_property
    def shared_result(self) -> str | None:
        """A result whose memory is an argument's, or an earlier result's."""
        seen = {self.params[index].name for index in self._given}
        for name in (self.params[index].name for index in self.results):
            if (root := self._sources.get(name) or name) in seen:
                return name
            seen.add(root)
        return None

    @functools.cached_property
    def read_densely(self) -> list[int]:
        """The places among the inputs of contiguous tensors that are only read."""
        return [
            place
            for place, param in enumerate(self.inputs)
            if isinstance(param, TensorParam) and not param.written and _is_contiguous(param)
        ]


def _one_or_all(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else results or None


def _is_contiguous(param: TensorParam) -> bool:
    """Tried at large sizes that all differ, where formulas agree only if they are the same."""
    names = sorted(set().union(*map(names_in, param.shape + param.strides)))
    sizes = {name: 1009**place * 1013 for place, name in enumerate(names)}
    shape = [evaluate(size, sizes) for size in param.shape]
    strides = [evaluate(size, sizes) for size in param.strides]
    return strides == [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def default_device() -> torch.device:
    """Where a kernel runs when no tensor says."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _orders_ranks(stmt: Stmt) -> bool:
    if not isinstance(stmt, Invoke):
        return False
    return stmt.system and stmt.order != "relaxed" and not stmt.within_gpu


def _parameter(procedure: Procedure, param: Any, written: set[str]) -> TensorParam | ScalarParam:
    if not isinstance(param, Buffer):
        return ScalarParam(param.name, scalar.dtype_of(param))
    shape: Any = tuple(scalar.to_size(size, procedure.sizes) for size in param.shape)
    strides: Any = tuple(scalar.to_size(size, procedure.sizes) for size in param.strides)
    return TensorParam(param.name, param.dtype, shape, strides, False, param.name in written)


def _outputs(procedure: Procedure, out_idx: int | Sequence[int] | None) -> tuple[int, ...]:
    given = [] if out_idx is None else list(out_idx) if isinstance(out_idx, Sequence) else [out_idx]
    if given and procedure.returned:
        raise ArgumentError(f"{procedure.name} returns its own results, so it takes no out_idx.")
    count = len(procedure.params) - len(procedure.made)
    for index in given:
        in_range = isinstance(index, int) and -count <= index < count
        if not in_range or not isinstance(procedure.params[index % count], Buffer):
            raise ArgumentError(
                f"out_idx has {index!r}; it must name tensors among {count} parameters."
            )
    return tuple(dict.fromkeys(index % count for index in given))
