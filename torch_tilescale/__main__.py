"""TileScale's command line."""

import argparse
from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from torch_tilescale import TileScaleError, demo, doctor
from torch_tilescale.compat import run
from torch_tilescale.runtime import cache, cache_space


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_tilescale", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")
    commands.add_parser("demo", help=demo.__doc__)
    commands.add_parser("doctor", help=doctor.__doc__)
    runner = commands.add_parser("run", help=run.__doc__)
    runner.add_argument("program", help="a Python file that imports tilelang")
    runner.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own arguments")
    keeper = commands.add_parser("cache", help="Show the cache of kernels, or clear it.")
    actions = keeper.add_subparsers(dest="action", metavar="action")
    actions.add_parser("show", help="List what it holds. This is the default.")
    clearer = actions.add_parser("clear", help="Remove the kernels, and keep the tuning records.")
    clearer.add_argument("--tuning", action="store_true", help="remove the tuning records too")
    options = parser.parse_args(arguments)
    if options.command == "run":
        if problem := run.why_not_runnable(options.program):
            runner.error(problem)
        return run.run(options.program, options.arguments)
    try:
        if options.command == "demo":
            demo.run()
        elif options.command == "cache":
            if options.action == "clear":
                _clear_cache(options.tuning)
            _show_cache()
        elif not doctor.run():
            parser.exit(1)
    except TileScaleError as error:
        parser.exit(1, f"{type(error).__name__}: {error}\n")


def _clear_cache(tuning: bool) -> None:
    if left := cache_space.clear(cache.cache_folder(), tuning):
        raise SystemExit(f"{len(left)} entries could not be removed, such as {left[0].folder}.")


def _show_cache() -> None:
    root, counts, sizes = cache.cache_folder(), Counter[str](), Counter[str]()
    limit = cache_space.limit_bytes() >> 20
    for entry in cache_space.entries(root):
        counts[entry.kind] += 1
        sizes[entry.kind] += entry.size
    rows = [(kind, counts[kind], sizes[kind] / 2**20) for kind in sorted(counts)]
    rows.append(("all", counts.total(), sizes.total() / 2**20))
    print(f"{root} may hold {limit:,} MiB, apart from tuning records.\n")
    print(tabulate(rows, ["kind", "entries", "MiB"], floatfmt=",.1f"))


if __name__ == "__main__":
    main()
