"""Which frames of a video are wanted."""

import math
from typing import NamedTuple, Self


class Position(NamedTuple):
    """A frame's place in its file. `frames_read` and `stamp_ms` are what OpenCV's capture reports once it has it."""

    number: int = 0
    seconds: float = 0.0
    frames_read: int = 0
    stamp_ms: float | None = None  # None where only OpenCV can tell.
    passed: int = 0  # How many frames a full pass yields before the span.


START = Position()


class Sampling(NamedTuple):
    stride: int = 1
    phase: int = 0
    interval_seconds: float | None = None
    start_seconds: float = 0.0
    end_seconds: float = math.inf
    first_number: int = 0  # Where a decoder takes over from another, or a client goes on.

    def from_frame(self, number: int) -> Self:
        return self._replace(first_number=max(number, self.first_number))

    def estimate(self, frames: float, fps: float) -> int:
        """Returns how many frames would be picked from a video with a steady frame rate."""
        first, stop = 0, max(int(frames), 0)
        if fps > 0:
            first, stop = (math.ceil(min(at * fps - 1e-4, stop)) for at in (self.start_seconds, self.end_seconds))
        if self.interval_seconds and fps * self.interval_seconds > 1:
            step = fps * self.interval_seconds
            return math.floor((stop - 1) / step + 1e-6) - math.floor((first - 1) / step + 1e-6)
        return len(range(self.phase, stop, self.stride)) - len(range(self.phase, first, self.stride))


class Picker:
    """Picks frames, and must see them all in display order. `passed` counts those that were due before the span."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._slot = sampling, -math.inf
        self.passed, self.is_over = 0, False

    def wants(self, number: int, seconds: float) -> bool:
        stride, phase, interval_seconds, start_seconds, end_seconds, first_number = self._sampling
        if interval_seconds is None:
            is_due = number % stride == phase
        else:
            # The microsecond keeps a frame that lies on a boundary from rounding below it.
            slot = math.floor((seconds + 1e-6) / interval_seconds)
            is_due, self._slot = slot != self._slot, slot
        if seconds < start_seconds:
            self.passed += is_due
            return False
        self.is_over = seconds >= end_seconds  # Times never go back.
        return is_due and not self.is_over and number >= first_number
