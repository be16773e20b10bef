"""Draws the results, with one panel for each workload."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import WHOLE_SECONDS, Result

OUR_COLOUR, PEER_COLOUR, INEXACT_COLOUR = "#2a7f3f", "#9aa0a6", "#d9822b"

Bar = tuple[Result, float, str]  # A result, the length of its bar, and its label.


def write_charts(folder: Path, results: Sequence[Result], machine: str) -> list[Path]:
    """Draws every rate. The jobs that were timed as whole processes also get a chart of their seconds."""
    rates = [(r, r.frames_per_second, f"{r.frames_per_second:,.{r.rate_digits}f}") for r in results]
    charts = [_write(folder / "bench.png", rates, f"Frames per second: {machine}")]
    if whole := [(r, seconds, f"{seconds:.1f} s") for r in results if (seconds := r.notes.get(WHOLE_SECONDS))]:
        charts.append(_write(folder / "whole.png", whole, f"Seconds for the whole command (less is better): {machine}"))
    return charts


def _write(path: Path, bars: Sequence[Bar], title: str) -> Path:
    groups = [(name, list(group)) for name, group in itertools.groupby(bars, lambda bar: bar[0].workload)]
    heights = [len(group) + 1 for _, group in groups]
    figure = Figure(figsize=(8, 0.6 + 0.2 * sum(heights) + 0.15 * len(groups)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=[height - 1 for height in heights])[:, 0]
    for axes, (name, group) in zip(panels, groups, strict=True):
        results, values, texts = zip(*group, strict=True)
        colours = [INEXACT_COLOUR if _flaw(r) else OUR_COLOUR if r.is_ours else PEER_COLOUR for r in results]
        drawn = axes.barh([result.contender for result in results], values, color=colours)
        axes.bar_label(drawn, [text + _flaw(r) for r, text in zip(results, texts, strict=True)], padding=3, fontsize=8)
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 1.2 * max(values) or 1), xticks=[])
        axes.tick_params(labelsize=8, length=0)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
    return path


def _flaw(result: Result) -> str:
    return " (not exact)" if result.differing_bytes else " (failed)" if result.failure else ""
