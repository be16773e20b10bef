"""Starts child processes on the benchmark's device, and sees that they end."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

import torch

TAIL_LINES = 25
HOLDER = """
import sys, torch
held = torch.empty(max(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), 0), dtype=torch.uint8, device="cuda")
print("free", torch.cuda.mem_get_info()[0], flush=True)
sys.stdin.read()
"""


class JobFailed(Exception):
    """The message's first line is the cause, and the rest is the tail of the child's output."""

    def __init__(self, cause: str, lines: Sequence[str]) -> None:
        super().__init__("\n".join([cause, *[line.rstrip() for line in lines if line.strip()][-TAIL_LINES:]]))


@contextlib.contextmanager
def python(arguments: Sequence[object], device: torch.device, timeout: float) -> Iterator[subprocess.Popen[str]]:
    """The child, and any of its own, are killed after `timeout` seconds, or on leaving if it has not ended."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=_environment(device),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as child:

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        timer = threading.Timer(timeout, kill)
        timer.start()
        try:
            yield child
        finally:
            timer.cancel()
            if child.poll() is None:
                kill()


@contextlib.contextmanager
def memory_held(device: torch.device, spared_bytes: int, timeout: float) -> Iterator[int]:
    """Another process takes the rest of the card's memory. Gives the bytes that are then free."""
    lines: list[str] = []
    with python(["-c", HOLDER, spared_bytes], device, timeout) as holder:
        assert holder.stdout
        for line in holder.stdout:
            if line.startswith("free "):
                yield int(line.split()[1])
                if holder.poll() is None:
                    return
            lines.append(line)
    raise JobFailed("the process that holds the card's memory ended early", lines)


def _environment(device: torch.device) -> dict[str, str]:
    """Picks a GPU as YOLOv5's --device does, by hiding the others. That flag would undo what is hidden already."""
    if device.type != "cuda":
        return dict(os.environ)
    visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.index or 0
    return {**os.environ, "CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}
