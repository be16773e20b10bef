"""What both ways of reading a connection share."""

from __future__ import annotations

import time
from dataclasses import dataclass

from yolo_dali.live.mailbox import Slot
from yolo_dali.threads import Crew

MAX_CLOCK_JUMP_SECONDS = 2.0
NO_KEY_FRAME = "no key frame arrived in time"


@dataclass
class Feed:
    """One connection to one camera."""

    crew: Crew
    slot: Slot
    vid_stride: int
    timeout_seconds: float
    paced: bool = False
    frames: int = 0
    _clock_offset: float = float("-inf")

    def next_is_due(self) -> bool:
        """Counts a frame, and tells whether the stride wants it."""
        self.frames += 1
        return (self.frames - 1) % self.vid_stride == 0

    def pace(self, stream_seconds: float) -> None:
        """Plays a source that arrives faster than real time, such as a file or HLS, at its own rate."""
        if not self.paced:
            return
        early_seconds = self._clock_offset + stream_seconds - time.monotonic()
        if abs(early_seconds) > MAX_CLOCK_JUMP_SECONDS:
            self._clock_offset = time.monotonic() - stream_seconds
        elif early_seconds > 0:
            self.crew.sleep(early_seconds)

    def describe(self, reported_fps: float, frame_count: float | None) -> None:
        """Records the rate as YOLOv5 does. `frame_count` is None for a live source."""
        self.slot.fps = max(reported_fps % 100, 0) if abs(reported_fps) < float("inf") else 0
        self.slot.fps = self.slot.fps or 30
        self.slot.frames = float("inf") if frame_count is None else max(int(frame_count), 1)
