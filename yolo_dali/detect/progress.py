"""A progress bar that log lines leave whole, and a log with times for a run that has no bar."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO, cast

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile
from tqdm.contrib.logging import logging_redirect_tqdm

from yolo_dali.runtime.logs import log


@contextlib.contextmanager
def progress_bar(**settings: Any) -> Iterator[tqdm]:
    """Shows a tqdm bar with these settings. Log lines appear above the bar."""
    # FFmpeg would write straight across the bar. Its lines name no file, and our log reports the same damage by name.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    with (
        logging_redirect_tqdm([logging.getLogger(name) for name in ("yolov5", "ultralytics")]),
        tqdm(leave=False, file=sys.stderr, **settings) as bar,
        contextlib.redirect_stderr(cast(TextIO, DummyTqdmFile(sys.stderr))),  # Our logs and Python's warnings go there.
    ):
        yield bar


@contextlib.contextmanager
def log_with_times() -> Iterator[None]:
    """Makes each line of our log begin with the time in UTC."""
    formatter = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler: Any = type(logging.lastResort)()  # It writes to whatever `sys.stderr` is at the time.
    handler.setFormatter(formatter)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
