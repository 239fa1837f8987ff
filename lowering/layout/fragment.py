"""How a tile is spread over threads and registers.

An index along each dimension is written in mixed radix, and each digit is also a digit of either
the thread number or the register number. In a 64x8 accumulator, row 16w + 8h + r and column
2q + e sit in register 2h + e of thread 32w + 4r + q. Thread digits that no dimension uses hold
copies. The arithmetic works on integers, arrays and IR expressions alike.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_tilescale.lowering.sizes import ceildiv


@dataclass(frozen=True)
class Digit:
    extent: int
    stride: int
    in_thread: bool

    @property
    def masks(self) -> list[int]:
        """The bits of the thread's number that it takes, if its extent is a power of two."""
        return [self.stride << bit for bit in range(self.extent.bit_length() - 1)]


def _thread(extent: int, stride: int) -> Digit:
    return Digit(extent, stride, in_thread=True)


def _register(extent: int, stride: int) -> Digit:
    return Digit(extent, stride, in_thread=False)


@dataclass(frozen=True)
class FragmentLayout:
    """`digits` lists each dimension's digits, outermost first. They may count past `shape`;
    those places hold nothing. With a `part`, only those of the role's `threads` hold anything,
    and the digits count from the first of them."""

    shape: tuple[int, ...]
    threads: int
    digits: tuple[tuple[Digit, ...], ...]
    part: range | None = None

    def __post_init__(self) -> None:
        counting = tuple(tuple(d for d in dim if d.extent > 1) for dim in self.digits)
        object.__setattr__(self, "digits", counting)

    def _digits(self, in_thread: bool) -> list[Digit]:
        chosen = (d for dim in self.digits for d in dim if d.in_thread == in_thread)
        return sorted(chosen, key=lambda digit: digit.stride)

    @property
    def holders(self) -> range:
        return self.part or range(self.threads)

    def local(self, thread: Any) -> Any:
        """A thread's number among the holders."""
        return thread - self.holders.start if self.holders.start else thread

    @property
    def registers(self) -> int:
        return math.prod(digit.extent for digit in self._digits(in_thread=False))

    @property
    def covered(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.extent for digit in dim) for dim in self.digits)

    @property
    def run(self) -> int:
        """How many neighbours along the last dimension are also neighbours in registers."""
        last = self.digits[-1][-1] if self.digits and self.digits[-1] else None
        return last.extent if last and not last.in_thread and last.stride == 1 else 1

    def lane_digits(self, dim: int) -> list[Digit]:
        """The digits by which threads share a dimension."""
        return [digit for digit in self.digits[dim] if digit.in_thread]

    def element(self, thread: Any, register: Any) -> list[Any]:
        """The indices of the element that this thread holds in this register."""
        return self._element(self.local(thread), register)

    def element_of_first(self, register: Any) -> list[Any]:
        """The same in the first holder. Its indices name the same registers as any other's."""
        return self._element(0, register)

    def _element(self, thread: Any, register: Any) -> list[Any]:
        indices = []
        for dim in self.digits:
            index = 0
            for digit in dim:
                number = thread if digit.in_thread else register
                index = index * digit.extent + number // digit.stride % digit.extent
            indices.append(index)
        return indices

    def register(self, indices: Sequence[Any]) -> Any:
        """The register that holds an element, in whichever threads hold it."""
        register = 0
        for index, dim in zip(indices, self.digits, strict=True):
            place = 1
            for digit in reversed(dim):
                if not digit.in_thread:
                    register = register + index // place % digit.extent * digit.stride
                place *= digit.extent
        return register

    @property
    def copies(self) -> int:
        return len(self.holders) // math.prod(d.extent for d in self._digits(in_thread=True))

    def copy_number(self, thread: Any) -> Any:
        """Counts, from 0, the threads that hold the same elements."""
        number, place, copies = 0, 1, 1
        for digit in [*self._digits(in_thread=True), _thread(1, len(self.holders))]:
            if digit.stride > place:
                number = number + self.local(thread) % digit.stride // place * copies
                copies *= digit.stride // place
            place = digit.stride * digit.extent
        return number

    def project(self, dims: Sequence[int | None]) -> "FragmentLayout":
        """The layout of a tile indexed by some of these dimensions, in the order given.

        None stands for a new dimension of one element.
        """
        kept = [() if dim is None else self.digits[dim] for dim in dims]
        strides, place = {}, 1
        for digit in self._digits(in_thread=False):
            if any(digit in dim for dim in kept):
                strides[digit] = place
                place *= digit.extent
        shape = tuple(1 if dim is None else self.shape[dim] for dim in dims)
        return replace(self._restrided(kept, strides), shape=shape)

    def without(self, dim: int) -> "FragmentLayout":
        """The layout of the lines that run along a dimension."""
        return self.project([None if d == dim else d for d in range(len(self.shape))])

    def in_order(self) -> "FragmentLayout":
        """The same threads, each with its registers renumbered in the order of the elements."""
        strides, place = {}, 1
        for digit in reversed([d for dim in self.digits for d in dim if not d.in_thread]):
            strides[digit] = place
            place *= digit.extent
        return self._restrided(self.digits, strides)

    def _restrided(
        self, digits: Sequence[Sequence[Digit]], strides: Mapping[Digit, int]
    ) -> "FragmentLayout":
        moved = (tuple(replace(d, stride=strides.get(d, d.stride)) for d in dim) for dim in digits)
        return replace(self, digits=tuple(moved))

    def squeezed(self) -> "FragmentLayout":
        return self.project([dim for dim, extent in enumerate(self.shape) if extent != 1])

    def reshaped(self, shape: Sequence[int]) -> "FragmentLayout":
        """The same layout for a shape that differs only in dimensions of one element."""
        dims = iter(dim for dim, extent in enumerate(self.shape) if extent != 1)
        return self.project([None if extent == 1 else next(dims) for extent in shape])

    def merged(self) -> "FragmentLayout":
        """The same layout in the fewest digits, so that equal layouts compare equal."""

        def merge(dim: tuple[Digit, ...]) -> tuple[Digit, ...]:
            digits: list[Digit] = []
            for digit in dim:
                above = replace(digit, stride=digit.stride * digit.extent)
                if digits and replace(digits[-1], extent=digit.extent) == above:
                    digit = replace(digit, extent=digit.extent * digits.pop().extent)
                digits.append(digit)
            return tuple(digits)

        return replace(self, digits=tuple(map(merge, self.digits)))

    def __str__(self) -> str:
        def show(digit: Digit) -> str:
            return f"{digit.extent}@{'t' if digit.in_thread else 'r'}{digit.stride}"

        text = " x ".join(f"[{' '.join(map(show, dim))}]" for dim in self.digits)
        return f"{text} in threads {self.part[0]} to {self.part[-1]}" if self.part else text


def coalesced(
    shape: Sequence[int], threads: int, vector: int, most_in_row: int = 0, banded: bool = False
) -> FragmentLayout:
    """Neighbouring threads hold neighbouring runs of up to `vector` elements. `most_in_row` limits
    the threads along the last dimension. If `banded`, a thread's rows are neighbours too."""
    shape = tuple(shape)
    while vector > 1 and (not shape or shape[-1] % vector or math.prod(shape) < threads * vector):
        vector //= 2
    digits: list[tuple[Digit, ...]] = []
    thread_stride, register_stride = 1, vector
    for dim in reversed(range(len(shape))):
        run = vector if dim == len(shape) - 1 else 1
        count, free = shape[dim] // run, threads // thread_stride
        free = math.gcd(free, most_in_row) if dim == len(shape) - 1 else free
        used = math.gcd(count, free)
        idle = (threads // thread_stride if used < free else free) // used
        if math.prod(shape[:dim]) < idle or used < min(8, count // 2):
            # Too few threads divide it evenly, so let some of them hang over the edge.
            used = next((n for n in range(count, free) if free % n == 0), free)
        rounds = ceildiv(count, used)
        pair = _register(rounds, register_stride), _thread(used, thread_stride)
        digits.insert(
            0, pair[::-1] if banded and dim < len(shape) - 1 else (*pair, _register(run, 1))
        )
        thread_stride *= used
        register_stride *= rounds
    return FragmentLayout(shape, threads, tuple(digits))
