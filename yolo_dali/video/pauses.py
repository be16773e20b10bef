"""OpenCV gives up on a video where too many packets of other streams lie between its frames."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator

import av

from yolo_dali.errors import Damaged, NotExact

VARIABLE, DEFAULT_LIMIT = "OPENCV_FFMPEG_READ_ATTEMPTS", 4096
MAX_HELD_FRAMES = 32  # FFmpeg holds up to 16 to reorder them, and one for each of up to 16 threads.


class Crowded(NotExact):
    """OpenCV may lose frames here, and so must we."""


def video_packets(container: av.container.InputContainer) -> Iterator[av.Packet]:
    """The packets of the first video stream, for as long as OpenCV is sure to find them."""
    setting = os.environ.get(VARIABLE, "")
    limit, index = int(setting) if setting.isdecimal() else DEFAULT_LIMIT, container.streams.video[0].index
    others, others_before = 0, deque([0], maxlen=MAX_HELD_FRAMES + 2)  # As many packets as one read may take.
    try:
        for packet in container.demux():
            if packet.stream_index == index:
                if others and not packet.is_discard:
                    others_before.append(others)
                yield packet
            elif (others := others + 1) - others_before[0] > limit:
                raise Crowded(f"OpenCV gives up after {limit} packets of other streams, unless {VARIABLE} allows more")
    except (av.FFmpegError, IndexError):  # PyAV raises IndexError for a stream that appears late.
        raise Damaged("the container cannot be read on") from None
