"""Checks and times a kernel on generated inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tilescale.lowering.launch import ScalarParam, TensorParam
from torch_tilescale.runtime.comparing import as_list, torch_assert_close
from torch_tilescale.runtime.executable import layout_of
from torch_tilescale.runtime.inputs import Input, TensorSupplyType, get_tensor_supply
from torch_tilescale.runtime.timing import do_bench
from torch_tilescale.runtime.tuning import allocate

_Function = Callable[..., Any]


class Profiler:
    """`func` is the kernel."""

    def __init__(
        self,
        kernel: _Function,
        params: Sequence[TensorParam | ScalarParam],
        supply_type: TensorSupplyType,
    ) -> None:
        self.func, self._params = kernel, params
        self._supply = get_tensor_supply(supply_type)
        self._written = [
            i for i, p in enumerate(params) if isinstance(p, TensorParam) and p.written
        ]

    def _get_inputs(self, given: Sequence[Any] | None = None) -> list[Any]:
        return [self._supply(Input.of(p)) for p in self._params] if given is None else list(given)

    def run_once(self, func: _Function | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def _both(
        self, reference: _Function, input_tensors: Sequence[Any] | None
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        """The kernel's results and the reference's. With no results, what each left in the tensors
        that the kernel writes. Neither sees the other's writes."""
        inputs = self._get_inputs(input_tensors)
        ours, theirs = self._spared(inputs), self._spared(inputs)
        found, expected = as_list(self.func(*ours)), as_list(reference(*theirs))
        found = found or [ours[place] for place in self._written]
        return found, expected or [theirs[place] for place in self._written]

    def _spared(self, inputs: Sequence[Any]) -> list[Any]:
        """With copies of the tensors that the kernel writes."""
        return [_copy(v) if place in self._written else v for place, v in enumerate(inputs)]

    def assert_allclose(
        self,
        reference_program: _Function,
        input_tensors: Sequence[Any] | None = None,
        atol: float = 0.01,
        rtol: float = 0.01,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        found, expected = self._both(reference_program, input_tensors)
        if len(found) != len(expected):
            raise AssertionError(
                f"The kernel gives {len(found)} results, and the reference {len(expected)}."
            )
        for ours, theirs in zip(found, expected, strict=True):
            if theirs is not None:
                names: Any = {"base_name": "the kernel", "ref_name": "the reference"}
                torch_assert_close(ours, theirs, rtol, atol, max_mismatched_ratio, **names)

    def manual_assert_close(
        self,
        reference_program: _Function,
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: _Function | None = None,
    ) -> None:
        """`manual_check_prog` gets the kernel's list of results, and the reference's."""
        (manual_check_prog or torch.testing.assert_close)(
            *self._both(reference_program, input_tensors)
        )

    def do_bench(
        self,
        func: _Function | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
    ) -> Any:
        """Milliseconds for the kernel, or for `func` on the kernel's inputs."""
        inputs, timed = self._get_inputs(input_tensors), func or self.func
        options = warmup, rep, n_warmup, n_repeat, quantiles, backend, return_mode
        # The events must be on the GPU that does the work. -1 leaves the current one.
        gpus = (value.get_device() for value in inputs if isinstance(value, torch.Tensor))
        with torch.cuda.device(next(gpus, -1)):
            return do_bench(lambda: timed(*inputs), *options)


def _copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return allocate(layout_of(value), value.device).copy_(value.detach())
