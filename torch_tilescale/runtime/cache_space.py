"""How much room the disk cache takes, and removing entries to keep it within its limit."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.runtime.errors import ArgumentError

LIMIT_VARIABLE = "TILESCALE_CACHE_MIB"
# Anything else can be built again. These took a GPU's time, and decide which kernel runs.
TUNING = "tuning"

_DEFAULT_MIB = 4096
_BLOCK_BYTES = 4096
# Measuring a large cache takes seconds, so it waits until this share of the limit is new.
_NEW_SHARE = 0.1
# It has a byte for each new block. Processes can all append to a file with no lock.
_TALLY = "tally"
_ENTRY_NAME = re.compile(r"[0-9a-f]{40}")


class Stored(NamedTuple):
    last_used: float
    kind: str
    folder: Path
    size: int


def limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(_DEFAULT_MIB)
    if not text.isdecimal() or not int(text):
        raise ArgumentError(f"{LIMIT_VARIABLE} is {text!r}; it must be a positive whole number.")
    return int(text) << 20


def entries(root: Path) -> Iterator[Stored]:
    """Whole or not. Others may be removing them meanwhile."""
    for folder in [each for kind in _folders(root) for each in _folders(kind)]:
        if _ENTRY_NAME.fullmatch(folder.name):
            with contextlib.suppress(OSError):
                size = _size(folder)
                yield Stored(folder.stat().st_mtime, folder.parent.name, folder, size)


def note_use(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


def note_new(root: Path, folder: Path) -> None:
    """If it is time to, removes the entries that were used longest ago."""
    limit = limit_bytes()
    with contextlib.suppress(OSError):
        with (root / _TALLY).open("ab") as tally:
            tally.write(bytes(_size(folder) // _BLOCK_BYTES))
        if (root / _TALLY).stat().st_size * _BLOCK_BYTES >= limit * _NEW_SHARE:
            (root / _TALLY).unlink()
            _shrink(root, limit * (1 - _NEW_SHARE), folder)


def clear(root: Path, tuning: bool) -> list[Stored]:
    """Gives what it could not remove."""
    for entry in entries(root):
        if tuning or entry.kind != TUNING:
            shutil.rmtree(entry.folder, ignore_errors=True)
    return [entry for entry in entries(root) if tuning or entry.kind != TUNING]


def _shrink(root: Path, most: float, spared: Path) -> None:
    total = 0
    for entry in sorted((each for each in entries(root) if each.kind != TUNING), reverse=True):
        total += entry.size
        if total > most and entry.folder != spared:
            shutil.rmtree(entry.folder, ignore_errors=True)


def _folders(parent: Path) -> list[Path]:
    try:
        with os.scandir(parent) as found:
            return [Path(each) for each in found if each.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _size(folder: Path) -> int:
    blocks = sum(ceildiv(file.stat().st_size, _BLOCK_BYTES) for file in folder.iterdir())
    return (1 + blocks) * _BLOCK_BYTES
