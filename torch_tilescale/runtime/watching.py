"""Remembers what a function gave, until something changes that it reads beside its arguments.

Those are its globals, closure and defaults, the attributes that it names and the items of
containers, and the same for the user's functions that it reaches.
"""

import dis
import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import PurePath
from typing import Any, Generic, NamedTuple, TypeVar

import torch

_Value = TypeVar("_Value")
_Check = Callable[[], bool]

_ABSENT = object()
_OURS = __name__.partition(".")[0]
_LIBRARIES = frozenset({_OURS, "torch", "numpy", *sys.stdlib_module_names})
_INSTALLED = frozenset({"site-packages", "dist-packages"})
# One reference to a framework's object can lead to most of the heap. The nearest come first.
_MOST_OBJECTS = 2000
_LEAVES = (str, int, float, torch.Tensor)
_GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class Watched(NamedTuple, Generic[_Value]):
    """`value` is good while all the `checks` pass."""

    value: _Value
    checks: tuple[_Check, ...] = ()


class Memo(Generic[_Value]):
    """The key None is never remembered. At its `limit`, it forgets everything."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._table: dict[Hashable, Watched[_Value]] = {}

    def get(self, key: Hashable | None) -> Watched[_Value] | None:
        found = self._table.get(key)
        if found and not all(map(operator.call, found.checks)):
            self._table.pop(key, None)
            return None
        return found

    def keep(self, key: Hashable | None, found: Watched[_Value]) -> Watched[_Value]:
        """Gives another thread's, if that came first."""
        if self._limit and len(self._table) >= self._limit:
            self._table.clear()
        return found if key is None else self._table.setdefault(key, found)


def watch(
    function: Callable[..., Any], arguments: Iterable[object], run: Callable[[], _Value]
) -> Watched[_Value]:
    """`run` calls `function`. What that call itself changes, such as a log, is not watched."""
    checks = _Reach(function, arguments).checks
    value = run()
    return Watched(value, tuple(filter(operator.call, checks)))


class _Reach:
    def __init__(self, function: Callable[..., Any], arguments: Iterable[object]) -> None:
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._attributes: set[str] = set()
        roots, named = [function, *arguments], -1
        # A function that is found late may name more attributes of an object that was found early.
        while named < len(self._attributes):
            named, pending, seen = len(self._attributes), deque(roots), dict[int, object]()
            self.checks: list[_Check] = []
            while pending and len(seen) < _MOST_OBJECTS:
                value = pending.popleft()
                if not isinstance(value, _LEAVES) and id(value) not in seen:
                    seen[id(value)] = value
                    pending += self._inside(value)

    def _is_users(self, module: object) -> bool:
        package = str(module).partition(".")[0]
        if package in _LIBRARIES:
            return package == self._package and package not in (_OURS, "builtins")
        file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
        return package == self._package or _INSTALLED.isdisjoint(PurePath(file).parts)

    def _read(self, read: Callable[[], object]) -> object:
        seen = read()
        self.checks.append(lambda: (now := read()) is seen or _same(now, seen))
        return seen

    def _inside(self, value: Any) -> Iterator[object]:
        if isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, list | set | dict):
            yield from self._items(value)
        elif isinstance(value, types.FunctionType):
            yield from self._read_by(value)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, types.ModuleType):
            if self._is_users(value.__name__):
                yield from self._named(vars(value))
        else:
            yield from self._attributes_of(value)

    def _items(self, container: Any) -> Iterator[object]:
        for view in (container, container.values()) if isinstance(container, dict) else [container]:
            self.checks.append(functools.partial(_same_items, view, seen := list(view)))
            yield from seen

    def _read_by(self, function: types.FunctionType) -> Iterator[object]:
        yield vars(function).get("__wrapped__")  # As a macro's.
        if not self._is_users(function.__globals__.get("__name__")):
            return
        global_names, attributes = _names(function.__code__)
        self._attributes |= attributes
        for name in global_names & function.__globals__.keys():
            yield self._read(functools.partial(function.__globals__.get, name, _ABSENT))
        for cell in function.__closure__ or ():
            yield self._read(functools.partial(_contents, cell))
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())

    def _named(self, namespace: Any, also: Iterable[str] = ()) -> Iterator[object]:
        for name in self._attributes.intersection([*namespace, *also]):
            yield self._read(functools.partial(namespace.get, name, _ABSENT))

    def _attributes_of(self, value: Any) -> Iterator[object]:
        is_class = isinstance(value, type)
        kind = value if is_class else type(value)
        own = {} if is_class else getattr(value, "__dict__", {})
        yield own.get("__wrapped__")
        if str(kind.__module__).partition(".")[0] == _OURS:
            return
        classes = [vars(base) for base in kind.__mro__ if self._is_users(base.__module__)]
        for namespace in classes:
            yield from self._named(namespace)
            yield namespace.get("__call__")
        if is_class:
            return
        inherited = {name: member for each in classes for name, member in each.items()}
        yield from self._named(own, also=inherited)
        for name in self._attributes & inherited.keys():
            if isinstance(inherited[name], types.MemberDescriptorType):  # One of its __slots__.
                yield self._read(functools.partial(getattr, value, name, _ABSENT))
        if isinstance(value, torch.nn.Module):
            yield from (child for name, child in value.named_children() if name in self._attributes)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that it, or a function inside it, reads."""
    steps = list(dis.get_instructions(code))
    global_names = {step.argval for step in steps if step.opname in _GLOBAL_READS}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    inner = [_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return (
        frozenset(global_names.union(*(names[0] for names in inner))),
        frozenset(attributes.union(*(names[1] for names in inner))),
    )


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The enclosing function has not set it yet.
        return _ABSENT


def _same_items(now: Any, seen: Any) -> bool:
    return len(now) == len(seen) and (
        all(map(operator.is_, now, seen)) or all(map(_same, now, seen))
    )


def _same(now: object, seen: object) -> bool:
    """An equal object will do only if it cannot change, since the checks follow the old one."""
    if now is seen or type(now) is not type(seen):
        return now is seen
    if isinstance(now, tuple):
        return _same_items(now, seen)
    return isinstance(now, int | float | str) and repr(now) == repr(seen)
