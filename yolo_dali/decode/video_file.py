"""An open video file, and what is wrong with it."""

from __future__ import annotations

import contextlib
import math
import os
import threading

import av
import cv2

from yolo_dali.decode import probes
from yolo_dali.decode.capture import open_container
from yolo_dali.decode.demux import codec_of, is_interlaced
from yolo_dali.decode.events import Ended, Event, Problem
from yolo_dali.decode.sampling import Sampling

REMEDY = "install opencv-python 5.1 or newer"
MAX_SHORTFALL_SECONDS = 0.25


class VideoFile:
    def __init__(self, index: int, path: str, sampling: Sampling, for_card: bool) -> None:
        self.index, self.path, self.sampling = index, path, sampling
        self.taken_over_at = math.inf  # The card's work from this frame on is void.
        self.stream: av.VideoStream | None = None
        self.codec, self.container_name, self.unreadable_because = "unknown", "", ""
        self.interlaced, self.claimed_frames, self.stored_hw = False, 0, (0, 0)
        self.is_probed = False
        self.reading = threading.Lock()  # Closing the container under a read would crash.
        try:
            self.container = open_container(path, headers_only=True)
            # An MP4's index has all that the card needs. Other containers take FFmpeg's trial decoding.
            if for_card and "mp4" not in self.container.format.name:
                self.container.close()
                self.container, self.is_probed = open_container(path), True
            self.container_name = self.container.format.name
            self.stream = stream = self.container.streams.video[0]  # OpenCV takes the first, not the best.
        except av.FFmpegError as error:
            self.unreadable_because = str(error.strerror).lower()
        except IndexError:
            self.unreadable_because = "it holds no video stream"
        else:
            self.codec, self.interlaced, self.claimed_frames = codec_of(stream), is_interlaced(stream), stream.frames
            if stream.codec_context:
                self.stored_hw = (stream.codec_context.height, stream.codec_context.width)

    def close(self) -> None:
        """PyAV's objects form cycles, so without this they would wait for the garbage collector."""
        with self.reading:
            if self.container_name:
                self.container.close()
            self.stream = None

    def opening_problems(self) -> list[Event]:
        if self.interlaced and probes.garbles_interlaced():
            cause = f"OpenCV {cv2.__version__} turns interlaced video into garbage; {REMEDY}, or deinterlace the file"
            return [Problem(self.index, cause)]
        return []

    def ending(self, frames: int, stopped_early: bool = False) -> list[Event]:
        """The last events of a file in which that many frames were found."""
        if not frames:
            return [Problem(self.index, self._why_no_frames(), unreadable=True), Ended(self.index)]
        if stopped_early:
            return [Problem(self.index, f"damaged at frame {frames}; the rest is not read"), Ended(self.index)]
        if self._is_cut_off(frames):
            return [Problem(self.index, f"cut off or damaged at frame {frames}"), Ended(self.index)]
        return [Ended(self.index)]

    def _why_no_frames(self) -> str:
        if self.unreadable_because:
            return f"it cannot be opened: {self.unreadable_because}"
        if self.codec == "av1":
            return f"OpenCV {cv2.__version__} gives no frames for this AV1 video; {REMEDY}"
        return f"OpenCV gives no frames for its {self.codec} video"

    def _is_cut_off(self, frames: int) -> bool:
        """A frame count that falls short proves nothing, since it is often wrong. The file's tail tells."""
        try:
            if self.container_name == "mpegts":
                return all(os.path.getsize(self.path) % packet_bytes for packet_bytes in (188, 192, 204))
            if frames == self.claimed_frames or self.unreadable_because:
                return False
            with open_container(self.path) as container:
                return _ends_early(container)
        except (av.FFmpegError, OSError):
            return True


def _ends_early(container: av.container.InputContainer) -> bool:
    stream = container.streams.video[0]
    entries = stream.index_entries
    if len(entries) and entries[len(entries) - 1].pos + entries[len(entries) - 1].size > (container.size or 0):
        return True
    promised_seconds = (container.duration or 0) / av.time_base
    if container.format.name == "avi" and stream.time_base:
        # FFmpeg shortens a cut-off AVI's duration to match, but keeps the header's count.
        promised_seconds = float(stream.frames * stream.time_base)
    with contextlib.suppress(av.FFmpegError):
        container.seek(int(promised_seconds * av.time_base))
    last_seconds = 0.0
    for packet in container.demux():
        if packet.is_corrupt:
            return True
        ticks = packet.dts if packet.pts is None else packet.pts
        if ticks is not None and packet.time_base:
            last_seconds = max(last_seconds, float((ticks + (packet.duration or 0)) * packet.time_base))
    return promised_seconds - last_seconds > MAX_SHORTFALL_SECONDS
