"""OpenCV's capture of a file, without its two ways of losing the frames of an intact one."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any

import av
import cv2
import numpy as np

from yolo_dali.decoders import interlaced, probes
from yolo_dali.decoders.pauses import Pauses
from yolo_dali.render.pictures import Pixels
from yolo_dali.sources.memory import AsFile, Source
from yolo_dali.video.capture import open_capture, open_container

SAMPLED = np.s_[::15, ::15]  # Odd, so as to meet both fields.


class MendedCapture:
    """It reads on over a pause in the picture, and has FFmpeg convert the interlaced frames that OpenCV cannot."""

    def __init__(self, source: Source, remote: cv2.VideoCapture | None = None) -> None:
        """A `remote` capture is of a URL whose first frame is progressive. It is not searched for pauses."""
        self._source, self._real, self._is_remote = source, remote or open_capture(source), remote is not None
        self._may_be_stale = probes.may_garble_interlaced()
        self._last_sample: Pixels | None = None
        self._second_opinion: Generator[av.VideoFrame, None, None] | None = None
        self._second_frame: av.VideoFrame | None = None
        self._second_count = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def grab(self) -> bool:
        is_grabbed = self._real.grab()
        if not is_grabbed and self._real.isOpened() and not self._is_remote:
            is_grabbed = any(self._real.grab() for _ in range(self._pauses.failures_after(self._count)))
        if is_grabbed and self._may_be_stale and self._last_sample is None and self._count > 1:
            self._last_sample = _sample(self._real.retrieve()[1])  # Or FFmpeg would have to follow to a late start.
        return is_grabbed

    def retrieve(self, *arguments: Any, **settings: Any) -> tuple[bool, Any]:
        is_retrieved, image = self._real.retrieve(*arguments, **settings)
        if is_retrieved and self._may_be_stale and image.ndim == 3:
            last, self._last_sample = self._last_sample, _sample(image)
            is_suspect = not self._is_remote if last is None else np.array_equal(last, image[SAMPLED])
            if is_suspect and (frame := self._by_ffmpeg()) and frame.interlaced_frame and probes.garbles_interlaced():
                orientation = probes.orientation_for(int(self._real.get(cv2.CAP_PROP_ORIENTATION_META)) % 360)
                image[:] = interlaced.as_later_opencv_shows(frame, image.shape[:2], orientation)
        return is_retrieved, image

    def read(self, *arguments: Any, **settings: Any) -> tuple[bool, Any]:
        return self.retrieve(*arguments, **settings) if self.grab() else (False, None)

    def release(self) -> None:
        self._real.release()
        self._second_opinion = self._second_frame = None

    @property
    def _count(self) -> int:
        return int(self._real.get(cv2.CAP_PROP_POS_FRAMES))

    @functools.cached_property
    def _pauses(self) -> Pauses:
        return Pauses(self._source)

    def _by_ffmpeg(self) -> av.VideoFrame | None:
        """The frame that was grabbed last, or the last that FFmpeg finds."""
        if self._second_opinion is None or self._second_count > self._count:
            self._second_opinion, self._second_count = _frames(self._source), 0
        while self._second_count < self._count:
            self._second_frame = next(self._second_opinion, self._second_frame)
            self._second_count += 1
        return self._second_frame


def _sample(image: Pixels | None) -> Pixels | None:
    return None if image is None else image[SAMPLED].copy()


def _frames(source: Source) -> Generator[av.VideoFrame, None, None]:
    file = AsFile(source)
    try:
        with open_container(file.path, headers_only=True) as container:
            yield from interlaced.decoded(container.demux(video=0))
    except (av.FFmpegError, IndexError):
        return
