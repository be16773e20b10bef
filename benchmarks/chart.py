"""Draws the results, one panel per workload."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import Result

OUR_COLOUR, PEER_COLOUR, INEXACT_COLOUR = "#2a7f3f", "#9aa0a6", "#d9822b"


def write_chart(path: Path, results: Sequence[Result], title: str) -> None:
    groups = [(name, list(group)) for name, group in itertools.groupby(results, lambda result: result.workload)]
    heights = [len(group) + 1 for _, group in groups]
    figure = Figure(figsize=(8, 0.6 + 0.27 * sum(heights) + 0.15 * len(groups)), layout="constrained")
    figure.suptitle(f"Frames per second: {title}")
    for axes, (name, group) in zip(
        figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0], groups, strict=True
    ):
        rates = [result.frames_per_second for result in group]
        colours = [INEXACT_COLOUR if _flaw(r) else OUR_COLOUR if r.is_ours else PEER_COLOUR for r in group]
        bars = axes.barh([result.contender for result in group], rates, color=colours)
        labels = [f"{r.frames_per_second:,.{r.rate_digits}f}{_flaw(r)}" for r in group]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 1.2 * max(rates) or 1), xticks=[])
        axes.tick_params(labelsize=8, length=0)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _flaw(result: Result) -> str:
    return " (not exact)" if result.differing_bytes else " (failed)" if result.failure else ""
