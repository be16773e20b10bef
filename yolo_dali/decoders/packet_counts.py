"""Counts a file's packets, to tell why OpenCV has failed to read a frame: at a pause, at damage, or at the end."""

from __future__ import annotations

import contextlib
import math
import os
from array import array

import av

from yolo_dali.sources.memory import AsFile, Source
from yolo_dali.video.capture import open_container
from yolo_dali.video.packet import MAX_HELD_FRAMES
from yolo_dali.video.tracks import video_tracks

VARIABLE, DEFAULT_LIMIT = "OPENCV_FFMPEG_READ_ATTEMPTS", 4096


class PacketCounts:
    """`frames` is the number of the video's packets that begin within the file's first `size` bytes."""

    def __init__(self, source: Source, size: float = math.inf) -> None:
        self._others_before, others, file = array("q", [0]), 0, AsFile(source)  # For each frame, from the second on.
        with contextlib.suppress(av.FFmpegError, IndexError), open_container(file.path, headers_only=True) as container:
            index = video_tracks(container)[0].index
            for packet in container.demux():
                if packet.stream_index != index:
                    others += 1
                elif packet.size and not packet.is_discard and (packet.pos or 0) < size:
                    self._others_before.append(others)
        self.frames = len(self._others_before) - 1
        self._others_before.append(others)

    def failures_at_pause(self, frames: int) -> int:
        """How many reads may fail between this many frames and the next, in an intact file.

        OpenCV gives a read up after so many packets of other streams, as where only the sound goes on.
        """
        setting = os.environ.get(VARIABLE, "")
        limit = int(setting) if setting.isdecimal() else DEFAULT_LIMIT
        within_reach = self._others_before[frames : frames + MAX_HELD_FRAMES + 2]
        return (within_reach[-1] - within_reach[0]) // max(limit, 1) if within_reach else 0
