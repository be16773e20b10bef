"""The progress bar, and the summary at the end."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

import psutil
from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile
from tqdm.contrib.logging import logging_redirect_tqdm

from yolo_dali.detect.command.ranks import Rank
from yolo_dali.detect.results.names import NamedSource
from yolo_dali.runtime.printable import printable


@contextlib.contextmanager
def progress_bar(**settings: Any) -> Iterator[tqdm]:
    """Log lines appear above it."""
    # FFmpeg would write straight across it. Its lines name no file, and ours on the same damage do.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    with (
        logging_redirect_tqdm([logging.getLogger(name) for name in ("yolov5", "ultralytics")]),
        tqdm(leave=False, file=sys.stderr, **settings) as bar,
        contextlib.redirect_stderr(cast(TextIO, DummyTqdmFile(sys.stderr))),  # Our logs and Python's warnings go there.
    ):
        yield bar


@contextlib.contextmanager
def log_with_times() -> Iterator[None]:
    """Our log's lines begin with the time in UTC."""
    formatter = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler: Any = type(logging.lastResort)()  # It writes to whatever `sys.stderr` is at the time.
    handler.setFormatter(formatter)
    logging.getLogger("yolo_dali").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("yolo_dali").removeHandler(handler)


class Progress:
    """The start-up ends when it is made."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._began_at, self._shown = rank, time.time(), contextlib.ExitStack()

    def show(self, total: int | None, needs_terminal: bool = False) -> None:
        """A bar that runs for months would fill a service's log."""
        is_hidden = self._rank.index > 0 or (needs_terminal and not sys.stderr.isatty())
        self._bar = self._shown.enter_context(progress_bar(total=total, unit=" frames", disable=is_hidden))

    def count(self, source: NamedSource) -> None:
        with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
            self._bar.postfix = printable(source.name) if not source.name.isprintable() else source.name
            self._bar.update()

    def summarise(self, frames: int, boxes: int, sources: collections.Counter[str], ending: str, folder: Path) -> None:
        seconds, start_up = time.time() - self._began_at, self._began_at - psutil.Process().create_time()
        prefix = f"Rank {self._rank.index}: " if self._rank.count > 1 else ""
        counts = ", ".join(f"{sources[status]} {status}" for status in ("done", "damaged", "skipped"))
        unfinished = f", {sources['unfinished']} unfinished" if sources["unfinished"] else ""
        with contextlib.suppress(OSError):
            self._shown.close()
            print(
                f"{prefix}{frames} frames and {boxes} boxes in {seconds:.2f} s, at {frames / seconds:.1f} frames/s, "
                f"after a start-up of {start_up:.1f} s. Sources: {counts}{unfinished}. {ending}"
                f"Results are in {printable(str(folder))}",
                flush=True,
            )
