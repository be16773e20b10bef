"""One video, encoded on all cores while its frames come one at a time."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from queue import SimpleQueue

from yolo_dali.encode.movie import Encoded, Movie
from yolo_dali.render.pictures import Pixels
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.runtime.threads import start_daemon

MIN_STRETCH_FRAMES, STRETCH_FRAMES = 4, 30
MAX_WAITING_BYTES = 2**31


Waiting = tuple[int, Callable[[], Pixels]]


class Encoding:
    """For one thread at a time. A failure is raised by a later call, and at the latest by `close`.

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
        self._open: tuple[SimpleQueue[Waiting | None], Future[Encoded]] | None = None

    def add(self, seconds: float, picture: Callable[[], Pixels]) -> None:
        """`picture` is called on another thread."""
        self._open = self._open or self._new_stretch()
        self._open[0].put((self._movie.number_for(seconds), picture))
        self.count += 1
        if self.count % self._length == 0:
            self._writing.call(self._write, self._end_stretch())

    def close(self) -> None:
        """It starts no thread, since at exit it could not."""
        last = self._end_stretch()
        with contextlib.closing(self._movie):
            try:
                self._writing.close()
            finally:
                wait([last])
            self._write(last)

    def _new_stretch(self) -> tuple[SimpleQueue[Waiting | None], Future[Encoded]]:
        """A daemon thread, because Python waits for the others before it finishes the writers that are still open."""
        waiting = SimpleQueue[Waiting | None]()
        encode = self._movie.open_stretch((number, picture()) for number, picture in iter(waiting.get, None))
        return waiting, start_daemon("encoding", encode)[1]

    def _end_stretch(self) -> Future[Encoded]:
        if self._open is None:
            (nothing := Future[Encoded]()).set_result(None)
            return nothing
        (waiting, encoded), self._open = self._open, None
        waiting.put(None)
        return encoded

    def _write(self, encoded: Future[Encoded]) -> None:
        self._movie.write(encoded.result())
        if self._movie.refusal:
            raise ValueError(f"{self._movie.path} is not written: {self._movie.refusal}")


class InOrder:
    """Calls functions one after another on a thread, while up to so many wait. A later call raises their errors."""

    def __init__(self, most_waiting: int) -> None:
        self._thread, self._most_waiting = ThreadPoolExecutor(1, "yolo_dali writing"), most_waiting
        self._pending: deque[Future[object]] = deque()

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        self._pending.append(self._thread.submit(function, *arguments))
        while self._pending and (self._pending[0].done() or len(self._pending) > self._most_waiting):
            self._pending.popleft().result()

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        with self._thread:
            self.wait()
