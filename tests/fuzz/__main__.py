"""Runs random tile programs against their references. See docs/fuzzing.md."""

import argparse
import itertools
import logging
import sys
from collections import Counter
from pathlib import Path

from fuzz.programs import generate
from fuzz.shrinking import shrink
from fuzz.trials import STAGES, Trial, build_for_gpu

_TARGETS = ("sm_90a", "sm_86")
_BUILT_TOGETHER = 64


def _sources(names, target):
    for name in names:
        if name.endswith(".py"):
            yield name, Path(name).read_text()
            continue
        first, _, stop = name.partition(":")
        for seed in range(int(first), int(stop or int(first) + 1)):
            yield f"seed {seed}", generate(seed, fp8=target == "sm_90a")


def _report(name, trial, target, options):
    outcome, source = trial.outcome, trial.source

    def fails_alike(smaller):
        again = Trial(smaller, target).finish(options.stage, options.device)
        return (again.verdict, again.reason) == (outcome.verdict, outcome.reason)

    print(f"--- {name} on {target}: {outcome.verdict}\n{outcome.details}\n", flush=True)
    print(shrink(source, fails_alike) if options.shrink else source, flush=True)


def _run(target, options):
    """Prints the counts, and returns that of the faults."""
    together = options.stage == "build" or options.device == "cuda"
    verdicts, reasons, sources = Counter(), Counter(), _sources(options.programs, target)
    while batch := list(itertools.islice(sources, _BUILT_TOGETHER if together else 1)):
        trials = {name: Trial(source, target) for name, source in batch}
        if together:
            build_for_gpu(trials.values())
        for name, trial in trials.items():
            outcome = trial.finish(options.stage, options.device)
            print(f"{name}: {outcome.verdict} {outcome.reason}", file=sys.stderr, flush=True)
            verdicts[outcome.verdict] += 1
            reasons.update([outcome.reason] * (outcome.verdict == "refused"))
            if outcome.is_fault or (options.refusals and outcome.verdict == "refused"):
                _report(name, trial, target, options)
    names = (STAGES[options.stage], "refused", "wrong", "crashed")
    print(f"{target}: {', '.join(f'{verdicts[name]} {name}' for name in names)}")
    for reason, count in reasons.most_common():
        print(f"{count:6} refused with {reason}")
    return verdicts["wrong"] + verdicts["crashed"]


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("programs", nargs="+", help="a seed, a range such as 0:300, or a .py file")
    parser.add_argument("--target", action="append", help="may repeat; default: sm_90a and sm_86")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--stage", choices=STAGES, default="run", help="how far each program goes")
    parser.add_argument("--shrink", action="store_true", help="cut down the programs it prints")
    parser.add_argument("--refusals", action="store_true", help="print refused programs too")
    options = parser.parse_args(arguments)
    return int(sum(_run(target, options) for target in options.target or _TARGETS) > 0)


if __name__ == "__main__":
    logging.getLogger("torch_tilescale").setLevel(logging.ERROR)
    sys.exit(main())
