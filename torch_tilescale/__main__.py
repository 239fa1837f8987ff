"""TileScale's command line."""

import argparse
from collections.abc import Sequence

from torch_tilescale import TileScaleError, demo
from torch_tilescale.compat import run


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_tilescale", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")
    commands.add_parser("demo", help=demo.__doc__)
    runner = commands.add_parser("run", help=run.__doc__)
    runner.add_argument("program", help="a Python file that imports tilelang")
    runner.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own arguments")
    options = parser.parse_args(arguments)
    if options.command == "run":
        if problem := run.why_not_runnable(options.program):
            runner.error(problem)
        return run.run(options.program, options.arguments)
    try:
        demo.run()
    except TileScaleError as error:
        parser.exit(1, f"{type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()
