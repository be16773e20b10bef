"""When a camera's frames are shown in its saved video."""

from __future__ import annotations

import math

from yolo_dali.detect.found import Found
from yolo_dali.live.connection import MAX_PROBE_SECONDS


class Pace:
    """Frames come in bursts, as at the start, and cameras misstate their rate. So each of the two bounds the other."""

    def __init__(self, is_recording: bool) -> None:
        self._is_recording, self._number, self._seconds = is_recording, 0, -math.inf

    def seconds_of(self, found: Found) -> float:
        if self._is_recording:  # It arrives as fast as it is taken.
            return found.frame_number / found.fps
        by_rate = self._seconds + (found.frame_number - self._number) / found.fps
        self._number = found.frame_number
        self._seconds = min(max(by_rate, found.timestamp), found.timestamp + MAX_PROBE_SECONDS)
        return self._seconds
