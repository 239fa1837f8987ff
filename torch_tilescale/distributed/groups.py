"""The groups that ranks share memory in: torch's, or one process standing in for several."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from torch_tilescale._torch_private.distributed import group_named
from torch_tilescale.lowering.peer_arguments import MAX_RANKS
from torch_tilescale.runtime.errors import ArgumentError

_LOOPBACK = "loopback:"


@dataclass(frozen=True)
class Group:
    """With no `processes`, every rank is this one."""

    name: str
    rank: int
    size: int
    processes: Any = None

    @property
    def is_destroyed(self) -> bool:
        try:
            return self.processes is not None and group_named(self.name) is not self.processes
        except RuntimeError:
            return True

    def gathered(self, value: object) -> list[Any]:
        """Each rank's value. Collective."""
        values: list[Any] = [value] * self.size
        if self.processes is not None:
            dist.all_gather_object(values, value, self.processes)
        return values


def loopback(ranks: int) -> str:
    """The name of a group whose every rank is this process, with its memory. It serves to test and
    time a kernel on one GPU: what it sends to a peer arrives here."""
    return group_of(f"{_LOOPBACK}{ranks}").name


def group_of(group: object) -> Group:
    """From a process group or its name. None is the default group, or else this rank alone."""
    is_running = dist.is_available() and dist.is_initialized()
    if group is None:
        group = dist.group.WORLD if is_running else f"{_LOOPBACK}1"
    if isinstance(group, str) and group.startswith(_LOOPBACK):
        count = group.removeprefix(_LOOPBACK)
        return _checked(Group(group, 0, int(count) if count.isdecimal() else 0))
    if isinstance(group, str):
        try:
            group = group_named(group)
        except RuntimeError:
            raise ArgumentError(f"This rank is in no process group named {group!r}.") from None
    if not (is_running and isinstance(group, dist.ProcessGroup)):
        raise ArgumentError(f"group is {group!r}; it must be a process group that has this rank.")
    return _checked(Group(group.group_name, group.rank(), group.size(), group))


def _checked(group: Group) -> Group:
    if not 1 <= group.size <= MAX_RANKS:
        raise ArgumentError(f"The group {group.name!r} must have from 1 to {MAX_RANKS} ranks.")
    return group
