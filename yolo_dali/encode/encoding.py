"""One video, encoded on all cores while its frames come one at a time."""

import contextlib
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from yolo_dali.encode.movie import Encoded, Movie
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.runtime.threads import start_daemon

MIN_STRETCH_FRAMES, STRETCH_FRAMES = 4, 30
MAX_WAITING_BYTES = 2**31

NumberedPicture = tuple[int, Callable[[], np.ndarray]]


class Encoding:
    """One thread at a time may add frames. A failure is raised by a later call, and at the latest by `close`.

    Each stretch has a thread, which starts on its frames as they come, so that little is left to do at the end.
    """

    def __init__(
        self, path: Path, codec: str, period_seconds: float, frame_bytes: int, budget_bytes: int, is_live: bool = False
    ) -> None:
        """`budget_bytes` bounds the pictures that wait."""
        self._movie, self.count = Movie(path, codec, period_seconds, is_live), 0
        frames = min(budget_bytes, MAX_WAITING_BYTES) // frame_bytes
        self._length = 1 if is_live else min(max(frames // 4, MIN_STRETCH_FRAMES), STRETCH_FRAMES)
        self._writing = InOrder(min(max(frames // self._length - 1, 1), usable_cores() + 1))
        self._frames = SimpleQueue[NumberedPicture | None]()
        self._encoded: Future[Encoded] | None = None  # It is None between two stretches.

    def add(self, seconds: float, picture: Callable[[], np.ndarray]) -> None:
        """Adds the frame that `picture` returns. That function is called on another thread."""
        self._encoded = self._encoded or self._new_stretch()
        self._frames.put((self._movie.number_for(seconds), picture))
        self.count += 1
        if self.count % self._length == 0:
            self._frames.put(None)
            encoded, self._encoded = self._encoded, None
            self._writing.call(self._write, encoded)

    def close(self) -> None:
        """Finishes the video. It starts no thread, since that is not possible at exit."""
        self._frames.put(None)
        last, self._encoded = self._encoded, None
        with contextlib.closing(self._movie):
            try:
                self._writing.close()
            finally:
                wait([last] if last else [])
            if last:
                self._write(last)

    def _new_stretch(self) -> Future[Encoded]:
        """Starts a stretch on a daemon thread, since Python joins other threads before it closes open writers."""
        self._frames = SimpleQueue()
        encode = self._movie.open_stretch((number, picture()) for number, picture in iter(self._frames.get, None))
        return start_daemon("encoding", encode)[1]

    def _write(self, encoded: Future[Encoded]) -> None:
        self._movie.write(encoded.result())
        if self._movie.refusal:
            raise ValueError(f"{self._movie.path} is not written: {self._movie.refusal}")


class InOrder:
    """Calls functions one after another on a thread. A later call raises their errors.

    The caller is held up while more than `most_waiting` calls wait, or while they hold more than `most_bytes`.
    """

    def __init__(self, most_waiting: int, most_bytes: float = math.inf) -> None:
        self._most_waiting, self._most_bytes = most_waiting, most_bytes
        self._thread = ThreadPoolExecutor(1, "yolo_dali writing")
        self._pending: deque[tuple[Future[object], int]] = deque()

    def call(self, function: Callable[..., object], *arguments: object, held_bytes: int = 0) -> None:
        self._pending.append((self._thread.submit(function, *arguments), held_bytes))
        while self._pending and (self._pending[0][0].done() or self._is_full()):
            self._pending.popleft()[0].result()

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft()[0].result()

    def close(self) -> None:
        with self._thread:
            self.wait()

    def _is_full(self) -> bool:
        return len(self._pending) > self._most_waiting or sum(held for _, held in self._pending) > self._most_bytes
