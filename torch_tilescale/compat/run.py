"""Run a TileLang program unchanged, with TileScale standing in for tilelang."""

import os
import runpy
import sys
from collections.abc import Sequence

from torch_tilescale.compat import modules


def why_not_runnable(path: str) -> str | None:
    if not os.path.isfile(path):
        return f"{path} is not a file"
    return None if os.access(path, os.R_OK) else f"{path} cannot be read"


def run(path: str, arguments: Sequence[str]) -> None:
    """As `python path arguments...` would. Processes that it starts get no stand-in."""
    modules.stand_in()
    sys.argv = [path, *arguments]
    if not sys.flags.safe_path:  # Python put the working folder first, for `-m`.
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    # Tracing reads the source, perhaps after the program has changed its working folder.
    runpy.run_path(os.path.abspath(path), run_name="__main__")
