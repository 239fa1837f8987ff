"""The schema of a user's op, and the kernel that each call of it gets."""

import inspect
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_tilescale.language.eager import Undeclared
from torch_tilescale.language.values import DType, dtype
from torch_tilescale.lowering.dtypes import is_float
from torch_tilescale.lowering.ir.names import Names
from torch_tilescale.lowering.launch import ScalarParam, TensorParam
from torch_tilescale.runtime.autotuner import Tuned
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.interface import Interface
from torch_tilescale.runtime.jit import Jitted
from torch_tilescale.runtime.kernel import Kernel

# What the first trace takes a T.const, and a tensor's own dtype, to be. Tile sizes divide it.
_TRIAL_SIZE, _TRIAL_DTYPE = 256, "float16"
_NO_DEFAULT = inspect.Parameter.empty
_PLAIN_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}


class _Argument(NamedTuple):
    name: str
    type: str
    default: Any = _NO_DEFAULT
    written: bool = False

    @property
    def legal_name(self) -> str:
        return self.name if self.name.isascii() else Names().fresh(self.name)

    def text(self, place: int) -> str:
        kind = f"Tensor(a{place}!)" if self.written else self.type
        text = f"{kind}{'?' * (self.default is None)} {self.legal_name}"
        return text if self.default is _NO_DEFAULT else f"{text}={self._default_text()}"

    def _default_text(self) -> str:
        if self.default is None:
            return "None"
        if self.type == "ScalarType":
            return str(dtype(self.default))
        if isinstance(self.default, float) and not math.isfinite(self.default):
            raise ArgumentError(
                f"{self.name} defaults to {self.default}, which a schema cannot say."
            )
        return json.dumps(self.default) if self.type in ("str", "int[]") else repr(self.default)


class _Form:
    """`written` names the arguments that the op changes."""

    def __init__(self, name: str, arguments: Sequence[_Argument], interface: Interface) -> None:
        self._name, self._results = name, len(interface.results)
        self.written = [argument.legal_name for argument in arguments if argument.written]
        self._check_results(interface)
        if not self.written and not self._results:
            raise ArgumentError(f"{name} neither returns a tensor nor writes one.")
        listed = ", ".join(argument.text(place) for place, argument in enumerate(arguments))
        returns = ", ".join(["Tensor"] * self._results)
        self.schema = f"({listed}) -> {returns if self._results == 1 else f'({returns})'}"

    def _check_results(self, interface: Interface) -> None:
        if shared := interface.shared_result:
            raise ArgumentError(
                f"{self._name} returns {shared}, which shares memory with an argument or another "
                "result. An op's results must be new tensors."
            )


class KernelForm(_Form):
    def __init__(self, name: str, kernel: Kernel) -> None:
        self._kernel, interface = kernel, kernel._interface
        super().__init__(name, [_run_time(p.name, p) for p in interface.inputs], interface)

    def launch(self, args: Sequence[Any]) -> tuple[Kernel, list[Any]]:
        return self._kernel, list(args)

    def outline(self, args: Sequence[Any]) -> tuple[Interface, list[Any]]:
        return self._kernel._interface, list(args)


class EagerForm(_Form):
    """The op's arguments are the function's parameters, less those that are tuned."""

    def __init__(self, name: str, marked: Jitted | Tuned, example: Mapping[str, Any]) -> None:
        self._marked = marked
        self._jitted = marked._jitted if isinstance(marked, Tuned) else marked
        self._config = marked._first_config() if isinstance(marked, Tuned) else {}
        eager = self._jitted._eager
        if eager is None:
            raise ArgumentError(
                f"{name} was given a function that makes a kernel. Call it, and pass that kernel."
            )
        if self._jitted._options.get("compile_once"):
            raise ArgumentError(
                f"{name} compiles when a graph calls it, and ranks may run different graphs, so it "
                "takes no compile_once. One process on each host builds each kernel in any case."
            )
        parameters = {n: p for n, p in eager.signature.parameters.items() if n not in self._config}
        values = {n: example.get(n, p.default) for n, p in parameters.items()}
        for each, value in values.items():
            if each in eager.run_time:
                values[each] = Undeclared(each, getattr(value, "dtype", _TRIAL_DTYPE))
            elif value is _NO_DEFAULT:
                raise ArgumentError(
                    f"{name} must trace its function, which needs a value for {each}. Give it "
                    f"a default, or pass example={{{each!r}: ...}}."
                )
        self._examples = values
        constants = {n: value for n, value in example.items() if n not in parameters}
        try:
            procedure, taken = eager.trace(values | self._config, constants, _TRIAL_SIZE)
        except Exception as error:
            error.add_note(
                f"{name} traced this with {_TRIAL_SIZE} for each T.const. To give one another "
                "value, pass example={name: value}."
            )
            raise
        interface = Interface(procedure, None)
        params = dict(zip(taken, interface.inputs, strict=True))
        self._arguments: dict[str, _Argument] = {}
        for each, parameter in parameters.items():
            if each in params:
                argument = _run_time(each, params[each])
            elif each in eager.run_time:  # Only other arguments would have declared it.
                argument = _Argument(each, "Tensor")
            else:
                argument = _Argument(each, _compile_time_type(name, each, values[each]))
            self._arguments[each] = argument._replace(default=parameter.default)
        super().__init__(name, list(self._arguments.values()), interface)

    def _keywords(self, args: Sequence[Any]) -> dict[str, Any]:
        """Torch leaves out the last arguments where they have their defaults."""
        given = zip(self._arguments, args, strict=False)
        return {name: _like(self._examples[name], value) for name, value in given}

    def launch(self, args: Sequence[Any]) -> tuple[Kernel, list[Any]]:
        kernel, taken = self._marked._launch(**self._keywords(args))
        self._check(kernel._interface, taken)
        return kernel, list(taken.values())

    def outline(self, args: Sequence[Any]) -> tuple[Interface, list[Any]]:
        interface, taken = self._jitted._outline(**self._keywords(args), **self._config)
        self._check(interface, taken)
        return interface, list(taken.values())

    def _check(self, interface: Interface, taken: Mapping[str, Any]) -> None:
        """Other constants may have led the function to do what the schema does not say."""
        self._check_results(interface)
        problems = [
            f"writes {name}"
            for name, param in zip(taken, interface.inputs, strict=True)
            if isinstance(param, TensorParam) and param.written
            if not self._arguments[name].written
        ]
        if len(interface.results) != self._results:
            problems.append(f"returns {len(interface.results)} tensors")
        if problems:
            raise ArgumentError(
                f"With these arguments {self._name} {problems[0]}, but its schema is "
                f"{self.schema}. Give custom_op an `example` that does the same."
            )


def _like(example: object, value: Any) -> object:
    """Torch passes lists and its own dtypes, which do not equal tuples and the language's."""
    if value is None:
        return None
    if isinstance(example, DType):
        return dtype(value)
    if isinstance(example, tuple):
        return type(example)(*value) if hasattr(example, "_fields") else tuple(value)
    return value


def _run_time(name: str, param: TensorParam | ScalarParam) -> _Argument:
    if isinstance(param, TensorParam):
        return _Argument(name, "Tensor", written=param.written)
    kind = "float" if is_float(param.dtype) else "bool" if param.dtype == "bool" else "SymInt"
    return _Argument(name, kind)


def _compile_time_type(op: str, name: str, value: object) -> str:
    if isinstance(value, DType | torch.dtype):
        return "ScalarType"
    if isinstance(value, tuple | list) and all(type(item) is int for item in value):
        return "int[]"
    if type(value) not in _PLAIN_TYPES:
        raise ArgumentError(
            f"{op}: {name} is {value!r}, which does not give an op's argument a type. Its default, "
            "or its value in `example`, must be a number, a string, a dtype or a list of ints."
        )
    return _PLAIN_TYPES[type(value)]
