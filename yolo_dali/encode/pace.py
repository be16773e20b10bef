"""Decides when a camera's frames are shown in its saved video."""

from __future__ import annotations

import math

from yolo_dali.live.connection import MAX_PROBE_SECONDS


class Pace:
    """Frames can arrive in bursts, and cameras misstate their rate. So the arrivals and the rate bound each other."""

    def __init__(self, is_recording: bool) -> None:
        self._is_recording, self._number, self._seconds = is_recording, 0, -math.inf

    def seconds_of(self, number: int, arrived_at: float, fps: float) -> float:
        if self._is_recording:  # A file's frames arrive as fast as they are taken.
            return number / fps
        by_rate = self._seconds + (number - self._number) / fps
        self._number = number
        self._seconds = min(max(by_rate, arrived_at), arrived_at + MAX_PROBE_SECONDS)
        return self._seconds
