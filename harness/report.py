"""The Markdown report: what passed, and which path that says something about."""

import collections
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
