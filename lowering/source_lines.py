"""Which line of the tile program each line of the CUDA text comes from."""

import re
from collections.abc import Sequence

from torch_tilescale.lowering.errors import Location

MARK = "ts_source_line"

# From each of these lines of the text on, counted from 0, the code comes from that place.
SourceLines = tuple[tuple[int, Location], ...]


def take_marks(text: str, places: Sequence[Location]) -> tuple[str, SourceLines]:
    """Removes the lines `MARK(n);`, each of which says that what follows is from `places[n]`."""
    kept: list[str] = []
    starts: dict[int, Location] = {}
    for line in text.split("\n"):
        if found := re.fullmatch(rf" *{MARK}\((\d+)\);", line):
            starts[len(kept)] = places[int(found[1])]
        else:
            kept.append(line)
    return "\n".join(kept), tuple(starts.items())


def with_line_directives(text: str, lines: SourceLines) -> str:
    """A directive counts on from its line, so every line of the kernel's body needs its own."""
    starts, directive, result = dict(lines), "", []
    for number, line in enumerate(text.split("\n")):
        if place := starts.get(number):
            file = re.sub(r'[\\"]', r"\\\g<0>", place.file).replace("\n", r"\n")
            directive = f'#line {place.line} "{file}"\n'
        result.append(directive + line)
    return "\n".join(result)
