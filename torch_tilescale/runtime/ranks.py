"""`compile_once`: one rank of a process group builds or tunes, and sends the others the result."""

import contextlib
import hashlib
import pickle
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from torch_tilescale.runtime import cache
from torch_tilescale.runtime.errors import ArgumentError, BuildError

_Value = TypeVar("_Value")


_RULE = "A jitted call that compiles on one rank must do so on all."


@dataclass(frozen=True)
class _Arrival:
    """Tells our message from one that a rank sent in some other collective."""

    message: object


@dataclass(frozen=True)
class _Failure:
    rank: int
    trace: str
    pickled: bytes | None

    @classmethod
    def of(cls, rank: int, error: Exception) -> "_Failure":
        trace = "".join(traceback.format_exception(error))
        try:
            pickle.loads(pickled := pickle.dumps(error))
        except (pickle.PickleError, TypeError, AttributeError):
            return cls(rank, trace, None)
        return cls(rank, trace, pickled)

    def raise_here(self) -> NoReturn:
        told = f"Rank {self.rank} failed in compile_once:\n{self.trace}"
        if self.pickled is None:
            raise BuildError(told)
        error: Exception = pickle.loads(self.pickled)
        error.add_note(told)
        raise error


@dataclass(frozen=True)
class Ranks:
    """Those that compile together. With no `group`, this process is alone and nothing is sent.

    Each calls `agree`, or fails inside `reporting`, and then `from_root`.
    """

    group: Any = None
    root: Any = 0

    @classmethod
    def of(cls, once: object, group: Any, root: object) -> "Ranks":
        if not (once and dist.is_available() and dist.is_initialized()):
            return cls()
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(
                f"compile_group is {group!r}; it must be a process group that holds this rank, "
                f"{dist.get_rank()}."
            )
        return cls(group, root)

    @property
    def is_root(self) -> bool:
        return self.group is None or bool(self.group.rank() == self.root)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Tells the others of an error here, which they would otherwise wait out in `agree`."""
        try:
            yield
        except Exception as error:
            if self.group is not None:
                self._gather(_Failure.of(self.group.rank(), error))
            raise

    def agree(self, what: str, text: Callable[[], str]) -> None:
        """Raises on every rank unless all have brought the same `text` and a sound root."""
        if self.group is None:
            return
        digest = hashlib.sha256(text().encode()).hexdigest()
        said = self._gather((self.root, cache.package_hash(), what, digest))
        for failure in (each for each in said if isinstance(each, _Failure)):
            failure.raise_here()
        for rank, (root, package, theirs, digest) in enumerate(said):
            if type(root) is not int or not 0 <= root < len(said):
                problem = f"compile_root is {root!r}; it must be from 0 to {len(said) - 1}"
            elif root != said[0][0]:
                problem = f"compile_root is {root}, and on rank 0 it is {said[0][0]}"
            elif package != said[0][1]:
                problem = "TileScale is not the same release as on rank 0"
            elif (theirs, digest) != said[0][2:]:
                problem = f"{theirs} differs from rank 0's {said[0][2]}, or its options do"
            else:
                continue
            raise ArgumentError(f"compile_once: on rank {rank} of the group, {problem}.")

    def from_root(self, work: Callable[[], _Value]) -> _Value:
        """What `work` gives on the root. The cache entries that it used reach every rank too."""
        if self.group is None:
            return work()
        if not self.is_root:
            message = self._broadcast(None)
            if isinstance(message, _Failure):
                message.raise_here()
            cache.adopt(message[1])
            value: _Value = message[0]
            return value
        try:
            with cache.recording() as entries:
                value = work()
        except Exception as error:
            self._broadcast(_Failure.of(self.root, error))
            raise
        self._broadcast((value, entries))
        return value

    def _gather(self, message: object) -> list[Any]:
        messages: list[Any] = [None] * self.group.size()
        with _answered("a rank did not arrive", _RULE):
            dist.all_gather_object(messages, _Arrival(message), self.group)
        for rank, each in enumerate(messages):
            if not isinstance(each, _Arrival):
                raise ArgumentError(f"compile_once: rank {rank} is in another collective. {_RULE}")
        return [each.message for each in messages]

    def _broadcast(self, message: object) -> Any:
        box = [message]
        with _answered("a rank has gone" if self.is_root else "the root did not answer"):
            dist.broadcast_object_list(box, dist.get_global_rank(self.group, self.root), self.group)
        return box[0]


@contextlib.contextmanager
def _answered(problem: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = "Its process ended, or the group's timeout passed."
        raise BuildError(f"compile_once: {problem}. {cause} {advice}".rstrip()) from error
