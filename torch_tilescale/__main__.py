"""TileScale's command line."""

import argparse
from collections.abc import Sequence

from torch_tilescale import TileScaleError, demo


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_tilescale", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help=demo.__doc__).set_defaults(run=demo.run)
    options = parser.parse_args(arguments)
    try:
        options.run()
    except TileScaleError as error:
        parser.exit(1, f"{type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()
