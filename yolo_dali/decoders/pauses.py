"""OpenCV gives a read up after so many packets of other streams, as where the picture pauses and the sound goes on."""

from __future__ import annotations

import contextlib
import os
from array import array

import av

from yolo_dali.sources.memory import AsFile, Source
from yolo_dali.video.capture import open_container
from yolo_dali.video.packet import MAX_HELD_FRAMES

VARIABLE, DEFAULT_LIMIT = "OPENCV_FFMPEG_READ_ATTEMPTS", 4096


class Pauses:
    """Tells such a failure, after which the next read goes on, from one at damage or at the end."""

    def __init__(self, source: Source) -> None:
        self._others_before, others, file = array("q", [0]), 0, AsFile(source)  # For each frame, from the second on.
        with contextlib.suppress(av.FFmpegError, IndexError), open_container(file.path, headers_only=True) as container:
            index = container.streams.video[0].index
            for packet in container.demux() if len(container.streams) > 1 else ():
                if packet.stream_index != index:
                    others += 1
                elif packet.size and not packet.is_discard:
                    self._others_before.append(others)
        self._others_before.append(others)

    def failures_after(self, frames: int) -> int:
        """How many reads may fail between this many frames and the next."""
        setting = os.environ.get(VARIABLE, "")
        limit = int(setting) if setting.isdecimal() else DEFAULT_LIMIT
        within_reach = self._others_before[frames : frames + MAX_HELD_FRAMES + 2]
        return (within_reach[-1] - within_reach[0]) // max(limit, 1) if within_reach else 0
