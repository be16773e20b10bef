"""OpenCV 4.13 to 5.0 fail to convert an interlaced frame, and hand out whatever their buffer held before."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterable
from typing import Any

import av
import numpy as np

from yolo_dali.render.pictures import Orientation, Pixels


def decoded(packets: Iterable[av.Packet]) -> Generator[av.VideoFrame, None, None]:
    """Passes over the packets that cannot be decoded."""
    for packet in packets:
        with contextlib.suppress(av.FFmpegError):
            yield from packet.decode()


def as_later_opencv_shows(
    frame: av.VideoFrame, shown_hw: tuple[int, ...], orientation: Orientation, **conversion: Any
) -> Pixels:
    """Field by field. `shown_hw` is the video's first size, to which OpenCV scales all frames."""
    height, width = shown_hw[::-1] if orientation & Orientation.TRANSPOSE else shown_hw
    image = frame.reformat(width, height, "bgr24", interpolation="BICUBIC", threads=1, **conversion).to_ndarray()
    return np.ascontiguousarray(as_shown(image, orientation))


def as_shown(image: Pixels, orientation: Orientation) -> Pixels:
    image = image[:: -1 if orientation & Orientation.FLIP_Y else 1, :: -1 if orientation & Orientation.FLIP_X else 1]
    return image.swapaxes(0, 1) if orientation & Orientation.TRANSPOSE else image
