"""The Markdown report: what passed, and which path that says something about."""

import collections
import re
from importlib import metadata

import cv2


def markdown(reports, card, reference):
    outcomes = collections.Counter(report.outcome for report in reports)
    frames = collections.Counter()
    for report in reports:
        for name, count in report.user_properties:
            frames[name] += count * report.passed
    lines = [
        "# yolo_dali parity report",
        "",
        f"**{'FAILED' if outcomes['failed'] else 'Passed' if outcomes['passed'] else 'Nothing ran'}**: "
        f"{outcomes['passed']} passed, {outcomes['failed']} failed, {outcomes['skipped']} skipped.",
        "",
        f"- GPU path: run on {card}.",
        f"- Reference: {reference}, with OpenCV {cv2.__version__} and PyAV {metadata.version('av')}.",
        "",
        "| Decoder | Frames with zero differing bytes |",
        "|---|---|",
        *(f"| {name} | {count} |" for name, count in sorted(frames.items())),
    ]
    for outcome in ("failed", "skipped"):
        if outcomes[outcome]:
            names = [f"- `{report.nodeid}`" for report in reports if report.outcome == outcome]
            lines += ["", f"## {outcome.capitalize()}", "", *names]
    return "\n".join(lines) + "\n"


def left_out(reasons):
    """Says in one line what the skipped tests lack, and how to get it. `reasons` has pytest's text for each test."""
    needs = collections.Counter(
        re.sub(r"^Skipped: (needs )?|could not import '(\w+).*", r"\2", reason, flags=re.DOTALL) for reason in reasons
    )
    listed = ", ".join(f"{need} ({count})" for need, count in needs.most_common())
    remedy = "" if set(needs) == {"a GPU"} else " `.ci/install` adds the missing programs and packages."
    return f"{len(reasons)} tests were left out, for want of {listed}.{remedy}"
