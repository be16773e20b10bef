"""Where cameras leave pictures, and the consumer collects them."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from yolo_dali.events import Decoder
from yolo_dali.live.catch_up import Turn
from yolo_dali.render.pictures import Pictures
from yolo_dali.threads import Crew

BUFFERED_FRAMES = 64
CATCH_UP_FRAMES = 5


@dataclass(frozen=True)
class CameraState:
    """One camera at one moment. `fresh` and `age_seconds` describe its frame in the last batch."""

    name: str
    connected: bool
    fresh: bool
    age_seconds: float
    decoded: int
    dropped: int
    reconnects: int
    decoder: Decoder


class Arrival(NamedTuple):
    picture: Pictures
    at: float


class Slot:
    """One camera's place in the mailbox.

    A thread that had to wait for a lock then holds it while it waits for the interpreter's, so a lock that all cameras
    took for each frame would line them up for good. Each slot has its own.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self.catch_up_turn = mailbox, mailbox.catch_up_turn
        self._lock = threading.RLock()
        self.unread: deque[Arrival] = deque()
        self._current: Arrival | None = None
        self._spent: list[Arrival | None] = []  # Freeing a tensor hands the interpreter lock over, so its camera does.
        self.decoder = Decoder("opencv")
        self.fps, self.frames = 30.0, float("inf")
        self.has_started = self.connected = self.fresh = self.behind = self.ended = False
        self.decoded = self.dropped = self.reconnects = 0
        self.failure: Exception | None = None

    @property
    def is_finite(self) -> bool:
        return self.frames != float("inf")

    @property
    def is_buffered(self) -> bool:
        return self._mailbox.buffered

    @property
    def shown(self) -> Arrival | None:
        with self._lock:
            return self._current or next(iter(self.unread), None)

    def will_be_seen(self) -> bool:
        """Whether the frame that has just arrived is worth converting."""
        return self._mailbox.buffered or not self.connected or self._mailbox.expects_consumer(1 / self.fps)

    def put(self, picture: Pictures | None, at: float, is_due: bool = True) -> None:
        """Counts a frame. It has no picture if the stride skips it, or if nobody would have seen it."""
        mailbox = self._mailbox
        mailbox.crew.check()
        self.decoded += 1
        if not is_due:
            return
        if picture is None:
            self.behind, self.dropped = True, self.dropped + 1
            return
        if mailbox.buffered and self.is_finite:
            mailbox.wait_for_collection(lambda: len(self.unread) < BUFFERED_FRAMES)
        with self._lock:
            mailbox.crew.check()
            self.unread.append(Arrival(picture, at))
            if len(self.unread) > (BUFFERED_FRAMES if mailbox.buffered else 1):
                self._spent.append(self.unread.popleft())
                self.dropped += 1
            self.reconnects += self.has_started and not self.connected
            self.has_started, self.connected, self.behind = True, True, False
            spent, self._spent = self._spent, []
        mailbox.announce()
        spent.clear()

    def disconnect(self, ended: bool = False, failure: Exception | None = None) -> None:
        with self._lock:
            self.connected = self.behind = False
            self.failure = failure  # First, so that nobody takes a failure for an end.
            self.ended = ended
        self._mailbox.announce()

    def advance(self) -> None:
        with self._lock:
            self.fresh = bool(self.unread)
            if self.fresh:
                self._spent.append(self._current)
                self._current = self.unread.popleft()

    def discard(self) -> None:
        with self._lock:
            self.unread.clear()
            self._current, self._spent, self.connected = None, [], False

    def state(self, name: str) -> CameraState:
        with self._lock:
            age_seconds = time.monotonic() - shown.at if (shown := self.shown) else float("inf")
            counts = (self.decoded, self.dropped, self.reconnects)
            return CameraState(name, self.connected, self.fresh, age_seconds, *counts, self.decoder)


class Mailbox:
    def __init__(self, crew: Crew, cameras: int, buffered: bool) -> None:
        self.crew, self.buffered = crew, buffered
        self._news, self._collected = crew.condition(), crew.condition()
        self.catch_up_turn = Turn()
        self.slots = [Slot(self) for _ in range(cameras)]
        self._consumer_waits = self._consumer_listens = False
        self._left_at, self._absence_seconds = time.monotonic(), 0.0

    def expects_consumer(self, frame_seconds: float) -> bool:
        """Guesses that the consumer stays away about as long as it did last time."""
        lateness = time.monotonic() - self._left_at - self._absence_seconds
        return self._consumer_waits or abs(lateness) < CATCH_UP_FRAMES * frame_seconds

    def announce(self) -> None:
        """For a camera, after a change to its slot."""
        if self._consumer_listens:
            self._consumer_listens = False
            with self.crew.lock:
                self._news.notify_all()

    def wait_for_collection(self, has_room: Callable[[], bool]) -> None:
        if not has_room():
            with self.crew.lock:
                self.crew.wait(self._collected, has_room)

    def wait_for_start(self) -> None:
        """Returns when every camera has a picture, or one has failed."""
        self._listen(lambda: all(s.has_started for s in self.slots) or any(s.failure for s in self.slots))

    def collect(self, patience_seconds: float) -> bool:
        """Makes each camera's next picture its current one. Returns False if none had one in time."""
        if not self._consumer_waits:
            self._consumer_waits, self._absence_seconds = True, time.monotonic() - self._left_at
        self._listen(lambda: self._has_news() or self.is_over(), patience_seconds)
        if self.is_over() or not self._has_news():
            return False
        if behind := [slot for slot in self.slots if slot.behind]:
            # The guess was wrong, and the newest frames were not converted: wait for the next ones.
            grace_seconds = CATCH_UP_FRAMES / min(slot.fps for slot in behind)
            self._listen(lambda: not any(slot.behind for slot in behind), grace_seconds)
        for slot in self.slots:
            slot.advance()
        self._consumer_waits, self._left_at = False, time.monotonic()
        with self.crew.lock:
            self._collected.notify_all()
        return True

    def is_over(self) -> bool:
        return any(slot.ended and not slot.unread for slot in self.slots)

    def discard(self) -> None:
        for slot in self.slots:
            slot.discard()

    def _listen(self, ready: Callable[[], bool], seconds: float | None = None) -> None:
        def look() -> bool:
            self._consumer_listens = True  # Before the look, so that no change falls between the two.
            return ready()

        with self.crew.lock:
            self.crew.wait(self._news, look, seconds)
        self._consumer_listens = False

    def _has_news(self) -> bool:
        # Buffered files move in step, so that the end of one does not cut the others short.
        lagging = self.buffered and any(slot.is_finite and slot.connected and not slot.unread for slot in self.slots)
        return not lagging and any(slot.unread for slot in self.slots)
