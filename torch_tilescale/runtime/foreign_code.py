"""Turns a C++ compiler's complaint about a program's own CUDA into an error at its lines."""

import contextlib
import re
from collections.abc import Iterator

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.runtime.errors import BuildError

# NVRTC, GCC and Clang all follow the message with the line that caused it.
_FIRST_ERROR = re.compile(r"error *: (.*)(?:\n(?: *\d+ \|)? +(\S.*))?")


@contextlib.contextmanager
def blaming_foreign_code(spec: KernelSpec) -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        if not spec.foreign or not (found := _FIRST_ERROR.search(str(error))):
            raise
        raise ProgramError(
            f"The CUDA that this program imports or calls does not compile: {found[1]}",
            *spec.foreign,
            details=f"  {found[2] or ''}\n\nIt has no headers, and the emulator runs no PTX.",
        ) from None
