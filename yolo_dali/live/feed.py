"""What all ways of reading a connection share: counting, pacing and delivering its frames."""

import math
import time
from dataclasses import dataclass, field

from yolo_dali.live.login import Login
from yolo_dali.live.mailbox import Slot
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.threads import ThreadGroup

MAX_CLOCK_JUMP_SECONDS = 2.0
MAX_KEY_FRAME_SECONDS = 60.0
MAX_FPS = 1000  # A stream that knows no rate reports its clock's, such as 90,000.


def duration_slack(seconds: float) -> float:
    """Returns how many seconds a source that is whole may end from the duration that it declares."""
    return max(1.0, seconds / 50)


@dataclass
class Feed:
    """One connection to one camera. A recording that is opened again passes over its first `played` frames."""

    group: ThreadGroup
    slot: Slot
    vid_stride: int
    timeout_seconds: float
    # HLS segments that failed on this or an earlier connection, and whether each is given up.
    failed_segments: dict[str, bool] = field(default_factory=dict)
    login: Login = field(default_factory=Login)
    paced: bool = False
    frames: int = 0
    played: int = 0
    connected_at: float = field(default_factory=time.monotonic)
    heard_at: float = 0.0  # When its last packet came. A run that waits for more in a stall is decoded much later.
    _clock_offset: float = -math.inf
    _last_frame_at: float = field(default_factory=time.monotonic)

    def next_was_played(self) -> bool:
        """Returns whether the next frame was already played before a reconnection, and counts it if it was."""
        was_played = self.frames < self.played
        self.frames += was_played
        return was_played

    def next_is_due(self, at: float, has_picture: bool = True) -> bool:
        """Counts a frame that arrived `at` this time, and tells whether the stride or the interval wants it."""
        self.frames, slot = self.frames + 1, self.slot
        if slot.interval_seconds is None:
            return (self.frames - 1) % self.vid_stride == 0
        seconds = (self.frames - 1) / slot.source_fps + 1e-6 if slot.is_finite else at
        is_due = has_picture and (span := seconds // slot.interval_seconds) > slot.last_span
        slot.last_span = span if is_due else slot.last_span
        return is_due

    def put(self, picture: Pictures | None, at: float, is_due: bool) -> None:
        self.slot.put(picture, at, is_due)
        self._last_frame_at, self.login.refusals = time.monotonic(), 0

    def expect_pictures(self) -> None:
        """Raises if video has kept arriving for too long without giving a frame."""
        limit = max(MAX_KEY_FRAME_SECONDS, self.timeout_seconds)
        may_be_held_up = self.slot.is_finite and self.frames  # A full buffer makes a finite source wait.
        if not may_be_held_up and time.monotonic() - self._last_frame_at > limit:
            raise ConnectionError(f"no key frame within {limit:g} s")

    def pace(self, stream_seconds: float) -> None:
        """Plays a source that arrives faster than real time, such as a file or HLS, at its own rate."""
        if not self.paced or self.frames < self.played:
            return
        early_seconds = self._clock_offset + stream_seconds - time.monotonic()
        if abs(early_seconds) > MAX_CLOCK_JUMP_SECONDS:
            self._clock_offset = time.monotonic() - stream_seconds
        elif early_seconds > 0:
            self.group.sleep(early_seconds)

    def describe(self, reported_fps: float, frame_count: float | None) -> None:
        """Records the rate as YOLOv5 does. `frame_count` is None for a live source."""
        slot = self.slot
        slot.fps = reported_fps % 100 if math.isfinite(reported_fps) and reported_fps % 100 else 30
        slot.source_fps = reported_fps if 0 < reported_fps < MAX_FPS else slot.fps
        # A source that was live stays live, whatever is served in its place during an outage.
        if frame_count is None or (slot.has_started and not slot.is_finite):
            slot.frames = math.inf
        else:
            slot.frames, self.paced = max(int(frame_count), 1), not slot.is_buffered
