"""Results as a table, as JSON and as a plot."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.results import Group, Result

WIN, LOSS = "#2a7ab0", "#c8553d"


def table(group: Group) -> str:
    headers = ["case", "TileScale", "peers", "peer ÷ ours", ""]
    rows = [_row(result) for result in group.results]
    lines = [tabulate(rows, headers, disable_numparse=True)] if rows else []
    if len(group.ratios) > 1:
        lines.append(f"geometric mean {group.geometric_mean:.3f}×, minimum {group.minimum:.3f}×")
    if group.failure:
        lines.append(f"FAILED in {group.failure}")
    return "\n".join(lines) or "No case matched."


def _row(result: Result) -> list[str]:
    notes = [result.note] if result.note else []
    if result.taken == 0:
        notes.append("left to torch")
    elif result.taken is not None:
        notes.append(f"products: {result.taken} taken, {result.left} left")
    return [
        result.case,
        f"{_number(result.ours)} {result.unit}",
        ", ".join(f"{name} {_number(value)}" for name, value in result.peers.items()),
        "" if result.ratio is None else f"{result.ratio:.3f}×",
        "; ".join(notes),
    ]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def write_json(groups: Sequence[Group], machine: Mapping[str, str], path: Path) -> None:
    records = {
        group.name: {
            "results": [{**dataclasses.asdict(r), "ratio": r.ratio} for r in group.results],
            "geometric_mean": group.geometric_mean,
            "minimum": group.minimum,
            "failure": group.failure,
        }
        for group in groups
    }
    text = json.dumps({"machine": machine, "groups": records}, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def write_plot(groups: Sequence[Group], machine: Mapping[str, str], path: Path) -> None:
    """One bar for each ratio, drawn from 1, so that a loss shows as plainly as a win."""
    ratios = {
        f"{group.name}: {result.case}": result.ratio
        for group in groups
        for result in group.results
        if result.ratio is not None
    }
    figure = Figure(figsize=(9, 1.5 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        list(ratios),
        [ratio - 1 for ratio in ratios.values()],
        left=1,
        color=[WIN if ratio >= 1 else LOSS for ratio in ratios.values()],
    )
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.15, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("the fastest peer's time ÷ TileScale's")
    axes.set_title(", ".join(f"{name} {value}" for name, value in machine.items()), fontsize=9)
    figure.savefig(path, dpi=150)
