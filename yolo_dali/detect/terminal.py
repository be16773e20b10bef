"""How a run meets its terminal or service manager: the signals that stop it, its progress bar, and its log."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile
from tqdm.contrib.logging import logging_redirect_tqdm

from yolo_dali.runtime.logs import log

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stop:
    """Ends a run at the first signal. Until there is something to `wake`, that raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.wake: Callable[[], None] | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        heeded = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup's choice holds.
        earlier = {number: signal.signal(number, self._handle) for number in heeded}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        if self.signal is None:
            self.signal = signal.Signals(number)
            if self.wake is None:
                raise KeyboardInterrupt
            # The interrupted thread may hold the locks that `wake` needs.
            threading.Thread(target=self.wake, name="yolo_dali stopping").start()


@contextlib.contextmanager
def progress_bar(**settings: Any) -> Iterator[tqdm]:
    """Shows a tqdm bar with these settings. Log lines appear above the bar."""
    # FFmpeg would write straight across the bar. Its lines name no file, and our log reports the same damage by name.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    seconds = 0.1 if sys.stderr.isatty() else 60  # A job of several days would fill a log with its bar.
    with (
        logging_redirect_tqdm([logging.getLogger(name) for name in ("yolov5", "ultralytics")]),
        tqdm(leave=False, file=sys.stderr, mininterval=seconds, miniters=1, **settings) as bar,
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
