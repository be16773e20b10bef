"""Where cameras leave pictures, and the consumer collects them."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from yolo_dali.decoders.events import Decoder
from yolo_dali.live.catch_up import Turn
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.logs import log
from yolo_dali.runtime.threads import ThreadGroup

BUFFERED_FRAMES = 64
CATCH_UP_FRAMES = 5
ALIKE_SHARE = 0.9  # A camera with this share of another's frame rate counts as equally fast.
WARNING_SECONDS = 60.0  # A camera warns of dropped frames at most this often.


@dataclass(frozen=True)
class CameraState:
    """One camera at one moment, as `LoadStreams.cameras` lists it.

    Attributes:
        connected: Whether frames are arriving. If not, `error` says why.
        fresh: Whether its frame in the last batch was new. `age_seconds` is the time since that frame arrived.
        dropped: How many wanted frames the caller never got, of all that were `decoded`.
        decoder: Its decoder's `name` and `is_fallback`, and the `reason` for a fallback.
    """

    name: str
    connected: bool
    fresh: bool
    age_seconds: float
    decoded: int
    dropped: int
    reconnects: int
    decoder: Decoder
    error: str = ""
    pixel_aspect: Fraction = Fraction(1)


class Arrival(NamedTuple):
    picture: Pictures
    at: float
    number: int


class View(NamedTuple):
    """What one camera has for a batch."""

    slot: Slot
    arrival: Arrival
    fresh: bool


class Slot:
    """One camera's place in the mailbox.

    A thread that had to wait for a lock then holds it while it waits for the interpreter's, so a lock that all cameras
    took for each frame would line them up for good. Each slot has its own.
    """

    def __init__(self, mailbox: Mailbox, name: str = "", shown_address: str = "") -> None:
        self.name, self.shown_address, self.group = name, shown_address, ThreadGroup(within=mailbox.group)
        self._mailbox, self.catch_up_turn = mailbox, mailbox.catch_up_turn
        self.is_buffered = mailbox.buffered
        self._lock = threading.RLock()
        self.unread: deque[Arrival] = deque()
        self._current: Arrival | None = None
        self._spent: list[Arrival | None] = []  # The camera frees these, since that hands the interpreter lock over.
        self.decoder = Decoder("opencv")
        self.fps = self.source_fps = 30.0  # `fps` is the rate as YOLOv5 reports it, modulo 100.
        self.frames = float("inf")
        self.has_started = self.connected = self.fresh = self.behind = self.ended = self.is_awaited = False
        self.decoded = self.dropped = self.reconnects = 0
        self.is_interlaced: bool | None = None  # Found out only where the installed OpenCV cannot convert that.
        self.error = ""  # Why it is down.
        self.failure: Exception | None = None
        self.interval_seconds, self.last_span = mailbox.interval_seconds, -math.inf  # The last span that gave a frame.
        self.pixel_aspect, self._warned_at = Fraction(1), -math.inf

    @property
    def is_finite(self) -> bool:
        return self.frames != float("inf")

    @property
    def shown(self) -> Arrival | None:
        with self._lock:
            return self._current or next(iter(self.unread), None)

    def will_be_seen(self) -> bool:
        """Returns whether the frame that has just arrived is worth converting."""
        return self.is_buffered or not self.connected or self._mailbox.expects_consumer(1 / self.fps)

    def put(self, picture: Pictures | None, at: float, is_due: bool = True) -> None:
        """Counts a frame. It has no picture if the stride skips it, or if nobody would have seen it."""
        mailbox = self._mailbox
        self.group.check()
        self.decoded += 1
        if not is_due:
            return
        if picture is None:
            self.behind, self.dropped = True, self.dropped + 1
            return
        if self.is_buffered and self.is_finite and len(self.unread) >= BUFFERED_FRAMES:
            with self.group.lock:
                self.group.wait(mailbox.collected, lambda: len(self.unread) < BUFFERED_FRAMES)
        with self._lock:
            self.group.check()
            self.unread.append(Arrival(picture, at, self.decoded - 1))
            is_back = bool(self.error)
            if is_overflowing := len(self.unread) > (BUFFERED_FRAMES if self.is_buffered else 1):
                self._spent.append(self.unread.popleft())
                self.dropped += 1
            self.reconnects += self.has_started and not self.connected
            self.has_started, self.connected, self.behind, self.error = True, True, False, ""
            spent, self._spent = self._spent, []
        mailbox.announce(self)
        spent.clear()
        if is_back:
            log.warning("%s is back", self.shown_address)
        if is_overflowing and self.is_buffered and at > self._warned_at + WARNING_SECONDS:
            self._warned_at = at
            log.warning(
                "%s drops frames, which come faster than they are taken (%d so far)", self.shown_address, self.dropped
            )

    def disconnect(self, error: str = "", ended: bool = False, failure: Exception | None = None) -> None:
        with self._lock:
            self.connected = self.behind = False
            self.failure = failure  # This is set first, so that nobody takes a failure for an end.
            self.error, self.ended = error, ended
        self._mailbox.announce(self)

    def advance(self) -> View | None:
        with self._lock:
            self.fresh = bool(self.unread)
            if self.fresh:
                self._spent.append(self._current)
                self._current = self.unread.popleft()
            return self._current and View(self, self._current, self.fresh)

    def discard(self) -> None:
        with self._lock:
            self.unread.clear()
            self._current, self._spent, self.connected, self.behind = None, [], False, False

    def state(self) -> CameraState:
        with self._lock:
            age_seconds = time.monotonic() - shown.at if (shown := self.shown) else float("inf")
            counts = (self.decoded, self.dropped, self.reconnects)
            return CameraState(
                self.name, self.connected, self.fresh, age_seconds, *counts, self.decoder, self.error, self.pixel_aspect
            )


class Mailbox:
    def __init__(
        self, group: ThreadGroup, buffered: bool, outlasts: bool = False, interval_seconds: float | None = None
    ) -> None:
        """With `outlasts`, the first source to end does not end the rest: every source that has started must end."""
        self.group, self.buffered, self._outlasts = group, buffered, outlasts
        self._news, self.collected, self._tried = group.condition(), group.condition(), group.condition()
        self.catch_up_turn, self.interval_seconds = Turn(), interval_seconds
        self.slots: list[Slot] = []  # The list is replaced and never changed, so reading it needs no lock.
        self.patience_frames = 0.0  # How long after a batch the next may wait for more cameras to have a new frame.
        self._consumer_waits = self._consumer_listens = False
        self._left_at, self._absence_seconds = time.monotonic(), 0.0

    def admit(self, slots: Sequence[Slot]) -> None:
        with self.group.lock:
            self.group.check()
            self.slots = [*self.slots, *slots]
            self._news.notify_all()

    def dismiss(self, slot: Slot) -> None:
        """Stops the slot's camera, without waiting for it."""
        with self.group.lock:
            self.slots = [other for other in self.slots if other is not slot]
            slot.group.stop()
        slot.discard()
        self.announce(slot)

    def expects_consumer(self, frame_seconds: float) -> bool:
        """Guesses that the consumer stays away about as long as it did last time."""
        lateness = time.monotonic() - self._left_at - self._absence_seconds
        return self._consumer_waits or abs(lateness) < CATCH_UP_FRAMES * frame_seconds

    def announce(self, slot: Slot) -> None:
        """Wakes the threads that wait for a change to this slot."""
        if slot.is_awaited:
            slot.is_awaited = False
            self._wake(self._tried)
        if self._consumer_listens:
            self._consumer_listens = False
            self._wake(self._news)

    def wait_for_first_try(self, slots: Sequence[Slot], seconds: float | None = None) -> None:
        """Returns when each camera has a picture or is down, or one has failed."""
        for slot in slots:
            slot.is_awaited = True
        with self.group.lock:
            self.group.wait(
                self._tried,
                lambda: all(s.has_started or s.error for s in slots) or any(s.failure for s in slots),
                seconds,
            )

    def collect(self, patience_seconds: float) -> list[View]:
        """Makes each camera's next picture its current one. Returns nothing if none had one in time."""
        if not self._consumer_waits:
            self._consumer_waits, self._absence_seconds = True, time.monotonic() - self._left_at
        self._listen(lambda: self._has_news() or self.is_over(), patience_seconds)
        if self.is_over() or not self._has_news():
            return []
        if self.patience_frames:
            self._wait_for_the_others()
        if behind := [slot for slot in self.slots if slot.behind]:
            # The guess was wrong, and the newest frames were not converted: wait for the next ones.
            grace_seconds = CATCH_UP_FRAMES / min(slot.fps for slot in behind)
            self._listen(lambda: not any(slot.behind for slot in behind), grace_seconds)
            for slot in behind:  # A camera that has stalled must not hold up every batch until its timeout.
                slot.behind = False
        views = [view for slot in self.slots if (view := slot.advance())]
        self._consumer_waits, self._left_at = False, time.monotonic()
        self._wake(self.collected)
        return views if any(view.fresh for view in views) else []  # The one with news may have been dismissed.

    def is_over(self) -> bool:
        spent = {slot for slot in self.slots if slot.ended and not slot.unread}
        if not (self._outlasts and spent):
            return bool(spent)
        return all(slot in spent or (slot.error and not slot.has_started) for slot in self.slots)

    def discard(self) -> None:
        for slot in self.slots:
            slot.discard()

    def _wait_for_the_others(self) -> None:
        """Waits for new frames from the fastest cameras, but not twice in a row for a camera that has stalled."""
        fastest = max(slot.source_fps for slot in self.slots)
        due = [slot for slot in self.slots if slot.fresh and slot.source_fps > ALIKE_SHARE * fastest]
        seconds = self._left_at + self.patience_frames / fastest - time.monotonic()
        self._listen(lambda: all(slot.unread or not slot.connected for slot in due), seconds)

    def _wake(self, condition: threading.Condition) -> None:
        with self.group.lock:
            condition.notify_all()

    def _listen(self, ready: Callable[[], bool], seconds: float) -> None:
        def look() -> bool:
            self._consumer_listens = True  # This is set before the look, so that no change falls between the two.
            return ready()

        with self.group.lock:
            self.group.wait(self._news, look, seconds)
        self._consumer_listens = False

    def _has_news(self) -> bool:
        # Buffered files move in step, so that the end of one does not cut the others short.
        lagging = self.buffered and any(slot.is_finite and slot.connected and not slot.unread for slot in self.slots)
        return not lagging and any(slot.unread for slot in self.slots)
