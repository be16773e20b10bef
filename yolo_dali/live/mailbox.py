"""Where cameras leave pictures, and the consumer collects them."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from yolo_dali.events import Decoder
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
    """One camera's place in the mailbox. Hold the crew's lock to read several fields at once."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self.catch_up_turn = mailbox, mailbox.catch_up_turn
        self.unread: deque[Arrival] = deque()
        self.current: Arrival | None = None
        self.decoder = Decoder("opencv")
        self.fps, self.frames = 30.0, float("inf")
        self.connected = self.fresh = self.behind = self.ended = False
        self.decoded = self.dropped = self.reconnects = 0
        self.failure: Exception | None = None

    @property
    def is_finite(self) -> bool:
        return self.frames != float("inf")

    @property
    def is_buffered(self) -> bool:
        return self._mailbox.buffered

    @property
    def has_started(self) -> bool:
        return bool(self.current or self.unread)

    def will_be_seen(self) -> bool:
        """Whether the frame that has just arrived is worth converting."""
        return self._mailbox.buffered or not self.connected or self._mailbox.expects_consumer(1 / self.fps)

    def put(self, picture: Pictures | None, at: float, is_due: bool = True) -> None:
        """Counts a frame. It has no picture if the stride skips it, or if nobody would have seen it."""
        mailbox = self._mailbox
        with mailbox.crew.lock:
            mailbox.crew.check()
            self.decoded += 1
            if not is_due:
                return
            self.behind = picture is None
            if picture is None:
                self.dropped += 1
                return
            was_lost = self.has_started and not self.connected
            if mailbox.buffered and self.is_finite:
                mailbox.crew.wait(mailbox.collected, lambda: len(self.unread) < BUFFERED_FRAMES)
            if len(self.unread) >= (BUFFERED_FRAMES if mailbox.buffered else 1):
                self.unread.popleft()
                self.dropped += 1
            self.unread.append(Arrival(picture, at))
            self.reconnects += was_lost
            self.connected = True
            mailbox.news.notify_all()

    def disconnect(self, ended: bool = False, failure: Exception | None = None) -> None:
        with self._mailbox.crew.lock:
            self.connected = self.behind = False
            self.ended, self.failure = ended, failure
            self._mailbox.news.notify_all()

    def state(self, name: str) -> CameraState:
        with self._mailbox.crew.lock:
            shown = self.current or next(iter(self.unread), None)
            age_seconds = time.monotonic() - shown.at if shown else float("inf")
            counts = (self.decoded, self.dropped, self.reconnects)
            return CameraState(name, self.connected, self.fresh, age_seconds, *counts, self.decoder)


class Mailbox:
    def __init__(self, crew: Crew, cameras: int, buffered: bool) -> None:
        self.crew, self.buffered = crew, buffered
        self.news, self.collected = crew.condition(), crew.condition()
        self.catch_up_turn = threading.Lock()
        self.slots = [Slot(self) for _ in range(cameras)]
        self._consumer_waits = False
        self._left_at, self._absence_seconds = time.monotonic(), 0.0

    def expects_consumer(self, frame_seconds: float) -> bool:
        """Guesses that the consumer stays away about as long as it did last time."""
        lateness = time.monotonic() - self._left_at - self._absence_seconds
        return self._consumer_waits or abs(lateness) < CATCH_UP_FRAMES * frame_seconds

    def wait_for_start(self) -> None:
        """Returns when every camera has a picture, or one has failed."""
        with self.crew.lock:
            slots = self.slots
            self.crew.wait(self.news, lambda: all(s.has_started for s in slots) or any(s.failure for s in slots))

    def collect(self, patience_seconds: float) -> bool:
        """Makes each camera's next picture its current one. Returns False if none had one in time."""
        with self.crew.lock:
            if not self._consumer_waits:
                self._consumer_waits, self._absence_seconds = True, time.monotonic() - self._left_at
            self.crew.wait(self.news, lambda: self._has_news() or self.is_over(), patience_seconds)
            if self.is_over() or not self._has_news():
                return False
            if behind := [slot for slot in self.slots if slot.behind]:
                # The guess was wrong, and the newest frames were not converted: wait for the next ones.
                grace_seconds = CATCH_UP_FRAMES / min(slot.fps for slot in behind)
                self.crew.wait(self.news, lambda: not any(slot.behind for slot in behind), grace_seconds)
            for slot in self.slots:
                slot.fresh = bool(slot.unread)
                if slot.unread:
                    slot.current = slot.unread.popleft()
            self._consumer_waits, self._left_at = False, time.monotonic()
            self.collected.notify_all()
            return True

    def is_over(self) -> bool:
        return any(slot.ended and not slot.unread for slot in self.slots)

    def discard(self) -> None:
        with self.crew.lock:
            for slot in self.slots:
                slot.unread.clear()
                slot.current, slot.connected = None, False

    def _has_news(self) -> bool:
        # Buffered files move in step, so that the end of one does not cut the others short.
        lagging = self.buffered and any(slot.is_finite and slot.connected and not slot.unread for slot in self.slots)
        return not lagging and any(slot.unread for slot in self.slots)
