"""Whatever the verifier accepts must run correctly. TILESCALE_TEST_MUTANTS sets how many are tried
for each schedule, and `pytest -s` shows the counts."""

import os
import random
from collections import Counter
from dataclasses import replace

import torch_tilescale.language as T
from tests.lowering.schedule.written_schedules import CASES, case, check, compiled
from torch_tilescale.lowering.errors import ScheduleError

MUTANTS = int(os.environ.get("TILESCALE_TEST_MUTANTS", "4"))


def drop(rng, entries):
    del entries[rng.randrange(len(entries))]


def move(rng, entries):
    entry = entries.pop(rng.randrange(len(entries)))
    entries.insert(rng.randrange(len(entries) + 1), entry)


def restage(rng, entries):
    index = rng.randrange(len(entries))
    entries[index] = replace(entries[index], stage=rng.randrange(3))


def restage_span(rng, entries):
    """Both ends move together, which gets past the checks of form to those of meaning."""
    stage, chosen = rng.randrange(4), getattr(rng.choice(entries), "pipeline", None)
    for index, entry in enumerate(entries):
        if not isinstance(entry, T.WSOpRef) and getattr(entry, "pipeline", None) == chosen:
            entries[index] = replace(entry, stage=stage)


def delay(rng, entries):
    for index, entry in enumerate(entries):
        if getattr(entry, "kind", None) is T.WSSyncKind.CONSUMER_RELEASE:
            entries[index] = replace(entry, delay=rng.randrange(4))


def hand_over(rng, lists):
    """Move or copy an entry to another role's list."""
    source, target = rng.choice([body for body in lists if body]), rng.choice(lists)
    index = rng.randrange(len(source))
    entry = source.pop(index) if rng.random() < 0.5 else source[index]
    target.insert(rng.randrange(len(target) + 1), entry)


def mutated(rng, schedule):
    in_a_list = [drop, move, move, restage, restage_span, restage_span, delay]
    change = rng.choice([*in_a_list, hand_over, "depth", "grid"])
    if change == "depth":
        pipelines = list(schedule.pipelines)
        index = rng.randrange(len(pipelines))
        pipelines[index] = replace(pipelines[index], depth=rng.randint(1, 5))
        return replace(schedule, pipelines=pipelines)
    if change == "grid":
        fields = {"cluster": rng.randint(1, 2), "cluster_axis": rng.randrange(2)}
        grid = T.WSGrid(persistent=rng.random() < 0.7, panel=rng.randrange(3), **fields)
        return replace(schedule, grid=grid)
    bodies = {s.id: {role: list(body) for role, body in s.bodies.items()} for s in schedule.scopes}
    lists = rng.choice([[*scope.values()] for scope in bodies.values() if any(scope.values())])
    change(rng, lists if change is hand_over else rng.choice([body for body in lists if body]))
    return replace(schedule, scopes=[T.WSScope(*item) for item in bodies.items()])


def mutants(rng, parents):
    """New schedules, each one change away from one of `parents`, which may grow meanwhile."""
    seen = {repr(parent) for parent in parents}
    while len(seen) <= MUTANTS:
        mutant = mutated(rng, rng.choice(parents))
        if repr(mutant) not in seen:
            seen.add(repr(mutant))
            yield mutant


def test_accepted_mutants_compute_what_the_program_does(device, monkeypatch):
    counts = Counter()
    for name in CASES:
        subject, schedule = case(name)
        valid = [schedule]
        for mutant in mutants(random.Random(name), valid):
            try:
                kernel = compiled(subject, mutant)
            except ScheduleError as error:
                assert error.locations
                counts[type(error).__name__] += 1
                continue
            counts["accepted"] += 1
            valid.append(mutant)
            for seed in "012":
                monkeypatch.setenv("TILESCALE_EMULATOR_SEED", seed)
                try:
                    check(subject, kernel, device, shape=(130, 72) if seed == "0" else (130, 40))
                except Exception as error:
                    error.add_note(f"A mutant of {name!r}, under seed {seed}:\n{mutant!r}")
                    raise
    accepted = counts.pop("accepted", 0)
    print(f"\n{accepted} mutants were accepted, and {counts.total()} rejected: {dict(counts)}")
    assert min(accepted, counts.total()) >= len(CASES) * MUTANTS // 10
    assert counts["DeadlockError"]
