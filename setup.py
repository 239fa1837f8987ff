"""Stops a build that would leave out the compiler. The metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

PACKAGE = Path(__file__).parent / "torch_tilescale"

missing = [name for name in ("lowering", "ops", "csrc") if not (PACKAGE / name).is_dir()]
if missing:
    raise SystemExit(
        f"torch_tilescale/{missing[0]} must be a symbolic link to ../{missing[0]}, and is not. "
        "Get the source with `git -c core.symlinks=true clone`, on a file system that has links."
    )

setup()
