"""The settings that show what the compiler does with a kernel."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.lowering.source_lines import with_line_directives
from torch_tilescale.runtime.errors import ArgumentError

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program
    from torch_tilescale.lowering.pipeline import Pass

_DUMP, _LINE_INFO = "TILESCALE_DUMP_IR", "TILESCALE_LINE_INFO"


def source_for_gpu(spec: KernelSpec) -> str:
    """Paths and lines would make a new cubin for each edit and checkout, so they are opt-in."""
    if os.environ.get(_LINE_INFO, "") in ("", "0"):
        return spec.source
    return with_line_directives(spec.source, spec.lines)


def is_dumping() -> bool:
    return bool(os.environ.get(_DUMP))


class Dump:
    """Runs passes, and if TILESCALE_DUMP_IR names a folder, writes the program after each."""

    def __init__(self, key: Sequence[str]) -> None:
        self._name = f"{key[0]}-{_digest(key)}"

    def run(self, program: "Program", passes: Sequence["Pass"]) -> "Program":
        from torch_tilescale.lowering import pipeline
        from torch_tilescale.lowering.ir.show import show

        if not is_dumping():
            return pipeline.run(program, passes)
        first = pipeline.PASSES.index(passes[0])
        # One program may be built with several schedules.
        folder = f"schedule-{_digest([repr(program.schedule)])}" if first else ""
        if not first:
            self._write("00-traced.txt", show(program))
        for number, step in enumerate(passes, first + 1):
            program = pipeline.run(program, [step])
            layouts = (
                f"layout in {role} of {name}: {layout}\n"
                for role, table in program.fragment_layouts.items()
                for name, layout in table.items()
            )
            text = "".join([show(program), *layouts])
            self._write(Path(folder, f"{number:02}-{step.__name__}.txt"), text)
        if first:
            self._write(Path(folder, "schedule.txt"), repr(program.schedule))
            self._write(Path(folder, "kernel.cu"), pipeline.emit(program).source)
        return program

    def _write(self, name: str | Path, text: str) -> None:
        path = Path(os.environ[_DUMP], self._name, name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise ArgumentError(f"{_DUMP} must name a folder to write in: {error}") from None


def _digest(parts: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:8]
