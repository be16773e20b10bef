"""Lets cameras that are behind take turns, and decode their backlog in runs.

Each packet hands the interpreter lock over about ten times. That is free while cameras wait for their frames. But when
many have a backlog, as at the start, each handover wakes another thread, and together they never catch up. So while one
catches up, the others wait in line behind it, where they leave the lock alone.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Generator, Iterator

from yolo_dali.video.packet import Packet

JITTER_SECONDS, BLOCKED_SECONDS = 0.05, 0.02
PATIENCE_SECONDS = 0.03  # A camera waits no longer for its turn, since the one before it may have stalled.
LOOK_AHEAD_EVERY_SECONDS = 1.0
MAX_RUN_PACKETS = 12


class Turn:
    """Lets one of a loader's cameras at a time read its backlog."""

    def __init__(self) -> None:
        self._line, self._held = threading.Lock(), threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._held.locked() or self._line.locked()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._line:
            while not (held := self._held).acquire(timeout=PATIENCE_SECONDS):
                self._held = threading.Lock()
        try:
            yield
        finally:
            held.release()


class _Reader:
    """Knows when a camera's packets are due, going by the earliest that any has come."""

    def __init__(self, packets: Iterator[Packet], tick_seconds: float, connected_at: float) -> None:
        self._packets, self._tick_seconds = packets, tick_seconds
        self._due_at, self._step, self._looked_ahead_at = connected_at, 0.0, connected_at
        self._seconds: float | None = None

    def fill(self, run: list[Packet], turn: Turn) -> None:
        now = time.monotonic()
        # Only a read ahead of time shows a backlog that the timetable does not know of, such as a cached GOP.
        must_line_up = turn.is_busy and now < self._looked_ahead_at + LOOK_AHEAD_EVERY_SECONDS
        if self._step and (must_line_up or now > self._next_due_at + JITTER_SECONDS):
            with turn.taken():
                while time.monotonic() > self._next_due_at and len(run) < MAX_RUN_PACKETS:
                    self._read(run, is_expected=True)
        if not run:
            is_ahead = now < self._next_due_at
            while self._read(run, is_expected=bool(run)) > self._step / 2:
                if len(run) == MAX_RUN_PACKETS:
                    return
            if is_ahead:
                self._looked_ahead_at = now

    @property
    def _next_due_at(self) -> float:
        return self._due_at + self._step

    def _read(self, run: list[Packet], is_expected: bool) -> float:
        """Returns how many seconds early the packet came."""
        asked_at = time.monotonic()
        run.append(packet := next(self._packets))
        now, seconds = time.monotonic(), (packet.dts or 0) * self._tick_seconds
        if self._seconds is not None and seconds > self._seconds:  # A clock that starts over keeps its pace.
            self._step = seconds - self._seconds
        # A camera that had to wait for this packet is not behind, whatever its clock says.
        has_waited = is_expected and now - asked_at > min(BLOCKED_SECONDS, self._step / 2)
        due_at = now if has_waited else self._next_due_at
        self._seconds, self._due_at = seconds, min(due_at, now)
        return due_at - now


def in_runs(
    packets: Iterator[Packet], tick_seconds: float, connected_at: float, turn: Turn
) -> Generator[list[Packet], None, None]:
    """Yields a backlog in runs of one format, and a punctual packet alone. No packet before an error is lost."""
    reader = _Reader(packets, tick_seconds, connected_at)
    while True:
        run: list[Packet] = []
        try:
            reader.fill(run, turn)
        except StopIteration:
            return
        finally:
            yield from (list(part) for _, part in itertools.groupby(run, lambda packet: packet.format))
