"""Lets a camera that is behind decode its backlog in runs.

Each packet hands the interpreter lock over about ten times. That is free while cameras wait for their frames. But when
all have a backlog, as at the start, each handover wakes another thread, and together they never catch up. So they also
take turns at reading.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Iterable

from yolo_dali.video.packet import Packet

JITTER_SECONDS = 0.05
BLOCKED_SECONDS = 0.02
PATIENCE_SECONDS = 0.25  # The connection of the one whose turn it is may have stalled.
MAX_RUN_PACKETS = 12


def in_runs(
    packets: Iterable[Packet], tick_seconds: float, connected_at: float, turn: threading.Lock
) -> Generator[list[Packet], None, None]:
    """A packet that is on time makes a run of its own. All packets before an error are yielded."""
    run: list[Packet] = []
    clock_offset, seconds, asked_at, has_turn = None, 0.0, 0.0, False

    def finished() -> list[Packet]:
        nonlocal run, has_turn
        if has_turn:
            turn.release()
        whole, run, has_turn = run, [], False
        return whole

    try:
        for packet in packets:
            now, last_seconds, seconds = time.monotonic(), seconds, (packet.dts or 0) * tick_seconds
            if clock_offset is None:
                clock_offset, last_seconds = connected_at - seconds, seconds
            # One that had to wait for this packet is not behind, whatever its clock says.
            has_waited = bool(run) and now - asked_at > BLOCKED_SECONDS
            clock_offset = now - seconds if has_waited else min(clock_offset, now - seconds)
            if run and packet.format is not run[0].format:
                yield finished()
            # A run goes on to the end of the backlog, so that its camera then sleeps, and leaves the lock alone.
            next_due_at = clock_offset + seconds + (seconds - last_seconds)
            is_behind = packet.dts is not None and now > next_due_at + (0 if run else JITTER_SECONDS)
            run.append(packet)
            if not is_behind or len(run) == MAX_RUN_PACKETS:
                yield finished()
            elif len(run) == 1:
                has_turn = turn.acquire(timeout=PATIENCE_SECONDS)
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
