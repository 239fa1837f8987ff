"""A compiled kernel that can be called with tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch

from torch_tilescale import _torch_private
from torch_tilescale.lowering.launch import ALIGNMENT, KernelSpec, ScalarParam, TensorParam
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.runtime.binding import Binding, Layout, bind, sizing_scalars
from torch_tilescale.runtime.debugging import source_for_gpu
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.foreign_code import blaming_foreign_code
from torch_tilescale.runtime.nvrtc import Cubin, cached_cubin
from torch_tilescale.runtime.peers import Heap, with_peers
from torch_tilescale.runtime.scalars import from_bits, to_bits
from torch_tilescale.runtime.wide_strides import too_wide, widened

if TYPE_CHECKING:
    from torch_tilescale.runtime.emulator import EmulatedKernel

MAX_PLANS = 1024
_NO_MEMORY = "has no memory behind it; it must hold its values"

# Takes one word for each parameter: a tensor's address, or a number's bits. It checks only that
# the tensors have memory.
Launch: TypeAlias = Callable[[tuple[int, ...]], None]

_instead_of_launching: Callable[["Executable"], None] | None = None


def rehearse(visit: Callable[["Executable"], None]) -> None:
    """From here on, this process launches nothing, and hands `visit` each kernel that it would."""
    global _instead_of_launching
    _instead_of_launching = visit


class Executable:
    """Runs a kernel on the GPU that holds its tensors, or for CPU tensors, on the emulator."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        self.heap: Heap | None = None  # Gives the ranks to a call that has no symmetric tensor.
        self._sizing_scalars = sizing_scalars(spec)
        self._written = [
            index
            for index, param in enumerate(spec.params)
            if isinstance(param, TensorParam) and param.written
        ]
        self._cubins: dict[str, Cubin] = {}
        self._emulated: EmulatedKernel | None = None
        self._plans: dict[tuple[object, ...], Launch] = {}
        self._widened: dict[frozenset[str], Executable] = {}

    def build(self, arch: str | None = None) -> Cubin:
        """The cubin, from the disk cache or from NVRTC. Needs no GPU. A portable kernel can be
        built for a later `arch` than its own."""
        arch = arch or self.spec.arch
        if arch not in self._cubins:
            with blaming_foreign_code(self.spec):
                self._cubins[arch] = cached_cubin(source_for_gpu(self.spec), arch)
        return self._cubins[arch]

    def __call__(self, *values: object) -> None:
        """Check `values`, which follow `spec.params`, and launch on torch's current stream."""
        spec = self.spec
        if len(values) != len(spec.params):
            names = ", ".join(param.name for param in spec.params)
            raise ArgumentError(
                f"{spec.name} was given {len(values)} arguments; it takes {len(spec.params)}: "
                f"{names}."
            )
        facts: list[object] = []
        words: list[int] = []
        for param, value in zip(spec.params, values, strict=True):
            if isinstance(param, ScalarParam):
                word = to_bits(f"{spec.name}: {param.name}", value, param.dtype)
                if param.name in self._sizing_scalars:
                    facts.append(word)
            else:
                tensor = plain_tensor(spec.name, param, value)
                word = tensor.data_ptr()
                facts += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
                facts.append(word % ALIGNMENT if word else None)
            words.append(word)

        key = tuple(facts)
        launch = self._plans.get(key)
        if launch is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            launch = self._plans[key] = self._plan(values, words)
        launch(tuple(words))
        for index in self._written:  # So that autograd notices if it had saved the old contents.
            torch.autograd.graph.increment_version(values[index])  # type: ignore[arg-type]

    def prepare(
        self,
        device: torch.device,
        layouts: Mapping[str, Layout],
        scalars: Mapping[str, int] | None = None,
    ) -> Launch:
        """Check and plan once, for any number of launches on tensors with these layouts.

        `scalars` gives the integer parameters that the grid or a shape depends on.
        """
        kernel = self.for_strides(layouts)
        binding = bind(kernel.spec, layouts, scalars or {})
        if binding.blocks and _instead_of_launching:
            _instead_of_launching(kernel)
        if binding.blocks == 0 or _instead_of_launching:
            return lambda words: None
        check = functools.partial(_check_addresses, self.spec, layouts)
        if device.type == "cuda":
            launch = kernel._prepare_on_gpu(binding, check, device.index)
        else:
            launch = kernel._prepare_on_emulator(binding, check)
        return (
            with_peers(self.spec, layouts, launch, lambda: self.heap) if self.spec.ranks else launch
        )

    def for_strides(self, layouts: Mapping[str, Layout]) -> "Executable":
        """Itself, unless a stride is too large for its argument."""
        if not (names := too_wide(self.spec, layouts)):
            return self
        if names not in self._widened:
            self._widened[names] = Executable(widened(self.spec, names))
        return self._widened[names]

    def _plan(self, values: Sequence[object], words: Sequence[int]) -> Launch:
        tensors: dict[str, torch.Tensor] = {}
        scalars: dict[str, int] = {}
        for param, value, word in zip(self.spec.params, values, words, strict=True):
            if isinstance(value, torch.Tensor):
                tensors[param.name] = value
            elif param.name in self._sizing_scalars:
                scalars[param.name] = int(from_bits(word, param.dtype))
        layouts = {name: layout_of(tensor) for name, tensor in tensors.items()}
        return self.prepare(common_device(self.spec.name, tensors), layouts, scalars)

    def _launched_blocks(self, binding: Binding, resident: int) -> int:
        """A persistent kernel gets the fewest blocks that finish in the fewest rounds, in whole
        rows of a panel if there is room. Blocks that stay in step share more in L2."""
        grid = self.spec.schedule.grid
        if not grid.persistent or binding.blocks <= resident:
            return binding.blocks
        if grid.tail:  # It has no rounds.
            return resident // self.spec.cluster * self.spec.cluster
        fewest = ceildiv(binding.blocks, ceildiv(binding.blocks, resident))
        steps = (self.spec.cluster * max(grid.panel, 1), self.spec.cluster)
        return next(n for step in steps if (n := ceildiv(fewest, step) * step) <= resident)

    def _prepare_on_gpu(self, binding: Binding, check: Launch, index: int) -> Launch:
        from torch_tilescale.runtime import driver, mailboxes
        from torch_tilescale.runtime.gpu_launch import GpuLaunch

        spec, gpu = self.spec, driver.open_gpu(index, self.spec.arch)
        cubin = self.build(gpu.arch).binary
        function = driver.load_function(
            gpu, cubin, spec.name, spec.threads, spec.cluster, spec.shared_bytes
        )
        if spec.ranks:
            mailboxes.attach(function)
        blocks = self._launched_blocks(binding, function.resident_blocks)
        current_stream = _torch_private.raw_stream_getter()
        dependent = spec.dependent and driver.can_launch_early()
        return GpuLaunch(function, blocks, binding.args, check, current_stream, dependent).run

    def _prepare_on_emulator(self, binding: Binding, check: Launch) -> Launch:
        from torch_tilescale.runtime.emulated_launch import EmulatedLaunch
        from torch_tilescale.runtime.emulator.kernel import RESIDENT_CLUSTERS, EmulatedKernel

        if self._emulated is None:
            with blaming_foreign_code(self.spec):
                self._emulated = EmulatedKernel(self.spec)
        blocks = self._launched_blocks(binding, RESIDENT_CLUSTERS * self.spec.cluster)
        return EmulatedLaunch(self._emulated, blocks, binding.args, check).run


_torch_private.hide_from_dynamo(Executable.__call__)


def _check_addresses(spec: KernelSpec, layouts: Mapping[str, Layout], words: Sequence[int]) -> None:
    """A tensor's storage can be freed under it, as FSDP does. A kernel's fault on that would cost
    the process its CUDA context."""
    for param, word in zip(spec.params, words, strict=False):
        if not word and isinstance(param, TensorParam) and not layouts[param.name].is_empty:
            raise ArgumentError(f"{spec.name}: {param.name} {_NO_MEMORY}.")


def plain_tensor(kernel: str, param: TensorParam, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        problem = f"is a {type(value).__name__}; it must be a tensor"
    elif value.layout is not torch.strided:
        problem = f"has layout {value.layout}; it must be a dense tensor"
    elif value.is_neg():
        problem = "is a lazily negated view; it must hold its values, as resolve_neg()'s does"
    else:
        return value
    raise ArgumentError(f"{kernel}: {param.name} {problem}.")


def common_device(kernel: str, tensors: Mapping[str, torch.Tensor]) -> torch.device:
    first = next(iter(tensors), None)
    device = torch.device("cpu") if first is None else tensors[first].device
    for name, tensor in tensors.items():
        what = f"{kernel}: {name}"
        if tensor.device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"{what} is on {tensor.device}; it must be on cuda or cpu.")
        if tensor.device != device:
            raise ArgumentError(
                f"{what} is on {tensor.device}; it must be on {device}, as {first} is."
            )
        if tensor.numel() and not tensor.data_ptr():
            raise ArgumentError(f"{what} {_NO_MEMORY}.")
    return device


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(tensor: torch.Tensor) -> Layout:
    misalignment = tensor.data_ptr() % ALIGNMENT
    return Layout(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), misalignment)


def misaligned(
    params: Sequence[TensorParam | ScalarParam], values: Sequence[object]
) -> frozenset[str]:
    """The tensors that need a kernel without TMA.

    Those are not aligned, have a stride of 0 or an innermost one other than 1, or are written and
    have rows that are not a multiple of 16 bytes long. A value of the wrong kind is left for the
    call to report.
    """
    names = set()
    for param, value in zip(params, values, strict=False):
        if (
            isinstance(param, TensorParam)
            and isinstance(value, torch.Tensor)
            and value.layout is torch.strided
            and dtype_name(value.dtype) == param.dtype
        ):
            layout = layout_of(value)
            if not (layout.suits_tma_stores if param.written else layout.suits_tma):
                names.add(param.name)
    return frozenset(names)
