"""What stands beside a kernel's CUDA text: the tile program's lines, and the emulator's checks."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

from torch_tilescale.lowering.errors import Location

MARK, EMULATOR_BEGIN, EMULATOR_END = "ts_source_line", "ts_emulator_begin", "ts_emulator_end"

# Each note comes before a line of the text, counted from 0. It is the place that the code from
# there on comes from, or a line of code that only the emulator runs.
SourceLines = tuple[tuple[int, Location | str], ...]


def take_marks(text: str, places: Sequence[Location]) -> tuple[str, SourceLines]:
    """Removes each `MARK(n);`, which stands for `places[n]`, and what is for the emulator."""
    kept: list[str] = []
    notes: list[tuple[int, Location | str]] = []
    inside = False
    for line in text.split("\n"):
        if found := re.fullmatch(rf" *{MARK}\((\d+)\);", line):
            notes.append((len(kept), places[int(found[1])]))
        elif line.strip() in (f"{EMULATOR_BEGIN}();", f"{EMULATOR_END}();"):
            inside = EMULATOR_BEGIN in line
        elif inside:
            notes.append((len(kept), line))
        else:
            kept.append(line)
    return "\n".join(kept), tuple(notes)


def places_of(lines: SourceLines) -> list[Location]:
    return [note for _, note in lines if isinstance(note, Location)]


def for_emulator(text: str, lines: SourceLines) -> str:
    """With the checks, and with each thread told its place as a number in `places_of(lines)`.
    The text holds no path or line, so a program that has moved is not built again."""
    before, numbers = defaultdict[int, str](str), itertools.count()
    for line, note in lines:
        code = note if isinstance(note, str) else f"ts::host::at({next(numbers)});"
        before[line] += f"{code}\n"
    return "\n".join(before[number] + line for number, line in enumerate(text.split("\n")))


def with_line_directives(text: str, lines: SourceLines) -> str:
    """A directive counts on from its line, so every line of the kernel's body needs its own."""
    starts = {number: note for number, note in lines if isinstance(note, Location)}
    directive, result = "", []
    for number, line in enumerate(text.split("\n")):
        if place := starts.get(number):
            # ptxas reads no escapes in a file's name.
            file = re.sub(r'["\\\n]', "?", place.file)
            directive = f'#line {place.line} "{file}"\n'
        result.append(directive + line)
    return "\n".join(result)
