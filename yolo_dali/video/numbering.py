"""Gives each of a video's frames the number and the time that it has in OpenCV, and picks the wanted ones."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush

import cv2

from yolo_dali.runtime.errors import NotExact
from yolo_dali.video.capture import open_capture
from yolo_dali.video.file import VideoFile
from yolo_dali.video.packet import MAX_HELD_FRAMES, Packet, Role
from yolo_dali.video.sampling import Picker, Position

MAX_DELAY = 256
MAX_STEP_BACK_FRAMES = 16  # Frames cannot be reordered any further.
MAX_STAMP_SECONDS = 1e9
UNKNOWN_RATE = 25.0
# These stamp a packet with the time at which it is decoded, so that B-frames make every frame late.
CONTAINERS_WITHOUT_DISPLAY_TIMES = ("avi", "asf")


class Clock:
    """Turns the stamps that OpenCV reports, which are 0 where there is none, into times that never go back."""

    def __init__(self, video: VideoFile) -> None:
        self._path = video.path
        self._starts_at_zero = video.starts_below_zero or video.container_name in CONTAINERS_WITHOUT_DISPLAY_TIMES
        self._stamp: float | None = None
        self._offset = self._seconds = 0.0

    def seconds_of(self, stamp: float) -> float:
        """Returns a frame's time. The clock must see every frame, in display order."""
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


class Numbering:
    def __init__(self, video: VideoFile) -> None:
        self.frames = self._wanted = 0
        self._video, self._clock, self.picker = video, Clock(video), Picker(video.sampling)
        self._decode_times: deque[int | None] = deque()

    def numbered(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        """Yields the packets in decode order.

        A number is settled once FFmpeg must have handed that frame out, so that nothing later can change it.
        """
        waiting: deque[Packet] = deque()
        unsettled: list[tuple[int, Packet]] = []
        for packet in packets:
            waiting.append(packet)
            if packet.role is Role.HIDDEN:
                packet.is_settled = True
            else:
                heappush(unsettled, (packet.order, packet))
                self._decode_times.append(packet.dts)
            if len(unsettled) > MAX_HELD_FRAMES:
                self._settle(heappop(unsettled)[1])
            while waiting and waiting[0].is_settled:
                yield waiting.popleft()
            if self.picker.is_over:
                break
            if len(waiting) > MAX_DELAY:
                raise NotExact("a frame is shown long after it is decoded")
        while unsettled:
            self._settle(heappop(unsettled)[1])
        yield from waiting

    def _settle(self, packet: Packet) -> None:
        video, pts, depth = self._video, packet.pts, packet.reorder_depth
        # For want of a display time, OpenCV reports the decode time of the packet that pushes the frame out.
        pushed_at = self._decode_times[depth] if depth < len(self._decode_times) else None
        self._decode_times.popleft()
        packet.is_settled = True
        if packet.is_discarded:
            return
        if pts is None and depth and video.codec == "hevc" and video.start_ticks is not None:
            raise NotExact("the video has B-frames without timestamps")
        ticks = pushed_at if pts is None else pts
        stamp = 0.0 if ticks is None else (ticks - (video.start_ticks or 0)) * video.tick_seconds
        if ticks and ticks < 0:
            video.starts_below_zero = True
        number, seconds = self.frames, self._clock.seconds_of(stamp)
        self.frames += 1
        if self.picker.wants(number, seconds):
            # Up to 4.12, OpenCV takes a display time of 0 for none.
            is_sure = video.has_plain_stamps and (pts or pts == pushed_at or not depth)
            stamp_ms = stamp * 1000 if is_sure else None
            packet.position = Position(number, seconds, number + 1, stamp_ms, self.picker.passed)
            packet.place = self._wanted
            self._wanted += 1
