"""What a traced function's assignments, branches and loops mean. Its rewritten code calls this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tilescale.language import blocks, maths
from torch_tilescale.language.buffers import Tile, Variable
from torch_tilescale.language.builder import Frame, current, here, mistake
from torch_tilescale.language.values import Value, to_expr
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.nodes import If, Let, While

# Larger expressions are computed once instead of being repeated at each use.
_MAX_INLINE_NODES = 48


@dataclass
class _Binding:
    value: object
    frame: Frame | None
    read_in: set[Frame]


class Flow:
    """The local names of one call of a traced function."""

    def __init__(self) -> None:
        self._builder = current()
        self._bindings: dict[str, _Binding] = {}
        self._depth = len(self._builder.frames)

    def bind(self, name: str, value: Any) -> Any:
        old = self._bindings.get(name)
        fresh = isinstance(value, Variable) and value.tile.hint is None
        if old and isinstance(old.value, Variable) and not fresh:
            old.value.tile[0] = value
            return old.value
        if old and any(frame.kind == "loop" and not frame.closed for frame in old.read_in):
            raise mistake(
                f"`{name}` is read and then assigned in a loop, but a plain name cannot carry a "
                "value to the next iteration.",
                f"Declare it before the loop with `{name} = T.alloc_var(dtype, init)`.",
            )
        if fresh:
            value.tile.hint = name
            value.initialize()
        elif isinstance(value, Tile):
            value.hint = value.hint or name
        elif isinstance(value, Value):
            value = self.snapshot(name, value)
        return self.introduce(name, value)

    def unpack(self, values: Any, hints: Sequence[str]) -> Any:
        """Read every value of `a, b = ...` before any of the stores, as Python does."""
        values = tuple(values)
        targets = [self._bindings.get(hint) for hint in hints]
        if len(hints) == len(values) and not any(
            t and isinstance(t.value, Variable) for t in targets
        ):
            return values
        return tuple(self.snapshot("held", v) if isinstance(v, Value) else v for v in values)

    def introduce(self, name: str, value: Any) -> Any:
        frames = self._builder.frames
        self._bindings[name] = _Binding(value, frames[-1] if frames else None, set())
        return value

    def snapshot(self, name: str, value: Value) -> Value:
        """A value that later stores cannot change."""
        builder, expr = self._builder, value.expr
        cheap = not scalar.loads(expr) and len(scalar.nodes(expr)) <= _MAX_INLINE_NODES
        if cheap or not builder.frames:
            return value
        if builder.inside("parallel"):
            variable = builder.variable(name, str(value.dtype))
            builder.emit(Let(variable, expr))
            return Value(variable)
        tile = Tile((1,), value.dtype, "local")
        tile.hint = name
        tile[0] = value
        return Value(tile.buffer.load(0))

    def read(self, name: str, value: Any) -> Any:
        binding = self._bindings.get(name)
        if binding is None or binding.value is not value or isinstance(value, Variable):
            return value
        frame, frames = binding.frame, self._builder.frames
        if frame and frame.closed and not isinstance(value, Tile):
            raise mistake(
                f"`{name}` was assigned inside a run-time block, and ended with it.",
                f"To keep it, declare it first with `{name} = T.alloc_var(dtype)`.",
            )
        if frame is None or frame in frames:
            binding.read_in.update(frames[frames.index(frame) + 1 if frame else 0 :])
        return value

    def loop(self, iterable: object, hints: Sequence[str]) -> Iterator[Any]:
        if not isinstance(iterable, blocks.Loop):
            raise mistake(
                f"A kernel cannot loop over a {type(iterable).__name__}.",
                "Use range, T.serial, T.unroll, T.Pipelined or T.Parallel.",
            )
        return iterable.trace(hints)

    range = staticmethod(blocks.serial)

    def named(self, context: Any, hints: Sequence[str]) -> Any:
        if isinstance(context, blocks.Kernel):
            context.hints = hints
        return context

    def branch(self, condition: object) -> Iterator[bool]:
        """Yield the side to trace: one for a Python condition, and both for a kernel's."""
        if not isinstance(condition, Value):
            yield bool(condition)
            return
        where, sides = here(), []
        for side in (True, False):
            with self._builder.block("branch") as frame:
                yield side
            sides.append(tuple(frame.body))
        self._builder.emit(If(to_expr(condition, "bool"), *sides, where=where))

    def repeat(self, test: Callable[[], object]) -> Iterator[None]:
        where = here()
        with self._builder.block("loop") as frame:
            condition = test()
            if not isinstance(condition, Value) or not scalar.loads(condition.expr):
                raise mistake(
                    "Nothing can change this `while` loop's condition.",
                    "Test a variable from T.alloc_var, or an element of a buffer.",
                )
            if frame.body:
                raise mistake("A `while` loop's condition cannot run statements.")
            yield
        self._builder.emit(While(to_expr(condition, "bool"), tuple(frame.body), where=where))

    def leave(self, value: Any) -> Any:
        if any(f.kind not in ("kernel", "group") for f in self._builder.frames[self._depth :]):
            raise mistake("`return` cannot leave a run-time branch or loop.")
        return value

    @staticmethod
    def both(left: Any, right: Callable[[], Any]) -> Any:
        if not isinstance(left, Value):
            return left and right()
        return maths.cast(left, "bool") & maths.cast(right(), "bool")

    @staticmethod
    def either(left: Any, right: Callable[[], Any]) -> Any:
        if not isinstance(left, Value):
            return left or right()
        return maths.cast(left, "bool") | maths.cast(right(), "bool")

    @staticmethod
    def negate(value: Any) -> Any:
        return ~maths.cast(value, "bool") if isinstance(value, Value) else not value

    @staticmethod
    def choose(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        if not isinstance(condition, Value):
            return if_true() if condition else if_false()
        return maths.if_then_else(condition, if_true(), if_false())
