"""The one rule for a frame's time, whichever decoder gives the frame."""

from __future__ import annotations

import functools

import cv2

from yolo_dali.video.capture import open_capture

MAX_STEP_BACK_FRAMES = 16  # As far as frames can be reordered.
MAX_STAMP_SECONDS = 1e9
UNKNOWN_RATE = 25.0


class Clock:
    """Turns the stamps that OpenCV reports, which are 0 where there is none, into times that never go back."""

    def __init__(self, path: str, starts_at_zero: bool) -> None:
        self._path, self._starts_at_zero = path, starts_at_zero
        self._stamp: float | None = None
        self._offset = self._seconds = 0.0

    def seconds_of(self, stamp: float) -> float:
        """Call it for every frame, in display order."""
        # Rounding to microseconds hides that the two decoders reach a stamp by different arithmetic.
        stamp = round(stamp * 1e6) / 1e6 if -MAX_STAMP_SECONDS < stamp < MAX_STAMP_SECONDS else 0.0
        last, seconds = self._stamp, stamp + self._offset
        if last is None:
            self._offset, seconds = (-stamp, 0.0) if self._starts_at_zero or stamp < 0 else (0.0, stamp)
        elif stamp == last or (not stamp and last > 0):
            seconds = self._seconds + self._period
        elif seconds < self._seconds:
            if self._seconds - seconds > MAX_STEP_BACK_FRAMES * self._period:
                self._offset = self._seconds + self._period - stamp  # The clock has started again.
            seconds = max(stamp + self._offset, self._seconds)
        self._stamp, self._seconds = stamp, seconds
        return round(seconds * 1e6) / 1e6

    @functools.cached_property
    def _period(self) -> float:
        rate = open_capture(self._path, threads=1).get(cv2.CAP_PROP_FPS)
        return 1 / (rate if 0 < rate < 1000 else UNKNOWN_RATE)
