"""Lets cameras that are behind take turns, and decode their backlog in runs.

Each packet hands the interpreter lock over about ten times. That is free while cameras wait for their frames. But when
many have a backlog, as at the start, each handover wakes another thread, and together they never catch up. So while one
catches up, the others wait in line behind it, where they leave the lock alone.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Iterable

from yolo_dali.video.packet import Packet

JITTER_SECONDS = 0.05
BLOCKED_SECONDS, STALLED_SECONDS = 0.02, 0.05
PATIENCE_SECONDS = 0.25  # The connection of the one whose turn it is may have stalled.
MAX_RUN_PACKETS = 12


class Turn:
    """Shared by the cameras of a loader."""

    def __init__(self) -> None:
        self._lock, self._taken_at = threading.Lock(), 0.0
        self.release = self._lock.release

    def is_busy(self, now: float) -> bool:
        """Not if it is held by a camera that has stalled."""
        return self._lock.locked() and now - self._taken_at < STALLED_SECONDS

    def take(self) -> bool:
        if is_taken := self._lock.acquire(timeout=PATIENCE_SECONDS):
            self._taken_at = time.monotonic()
        return is_taken


class _Timetable:
    """When a camera's packets are due, going by the earliest that any has come."""

    def __init__(self, connected_at: float) -> None:
        self._due_at, self._step = connected_at, 0.0
        self._seconds: float | None = None

    @property
    def next_due_at(self) -> float:
        return self._due_at + self._step

    def advance(self, seconds: float, now: float, is_on_time: bool) -> None:
        if self._seconds is not None and seconds > self._seconds:  # A clock that starts over keeps its pace.
            self._step = seconds - self._seconds
        self._seconds, self._due_at = seconds, now if is_on_time else min(self.next_due_at, now)


def in_runs(
    packets: Iterable[Packet], tick_seconds: float, connected_at: float, turn: Turn
) -> Generator[list[Packet], None, None]:
    """A packet that is on time makes a run of its own. All packets before an error are yielded."""
    run: list[Packet] = []
    timetable, asked_at, has_turn = _Timetable(connected_at), 0.0, False

    def finished() -> list[Packet]:
        nonlocal run, has_turn
        if has_turn:
            turn.release()
        whole, run, has_turn = run, [], False
        return whole

    try:
        for packet in packets:
            now = time.monotonic()
            # One that had to wait for this packet is not behind, whatever its clock says.
            has_waited = bool(run) and now - asked_at > BLOCKED_SECONDS
            timetable.advance((packet.dts or 0) * tick_seconds, now, has_waited or packet.dts is None)
            if run and packet.format is not run[0].format:
                yield finished()
            is_catching_up = bool(run) or turn.is_busy(now) or now > timetable.next_due_at + JITTER_SECONDS
            if is_catching_up and not run:
                has_turn = turn.take()
            run.append(packet)
            has_more = packet.dts is not None and time.monotonic() > timetable.next_due_at
            if not (is_catching_up and has_more) or len(run) == MAX_RUN_PACKETS:
                yield finished()
            asked_at = time.monotonic()
    except Exception:
        if run:
            yield finished()
        raise
    else:
        if run:
            yield finished()
    finally:
        finished()
