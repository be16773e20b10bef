"""`cap`: YOLOv5's capture as its callers see it, though the frames are decoded elsewhere and ahead."""

from collections.abc import Iterator
from typing import Any

import cv2

from yolo_dali.decoders.events import Decoded, Problem
from yolo_dali.decoders.opencv_video import MendedCapture
from yolo_dali.render.pictures import Pictures
from yolo_dali.sources.memory import Source
from yolo_dali.video.sampling import START, Picker, Position, Sampling

SEEKS = (cv2.CAP_PROP_POS_MSEC, cv2.CAP_PROP_POS_FRAMES, cv2.CAP_PROP_POS_AVI_RATIO)
OF_THE_LAST_FRAME = tuple(
    getattr(cv2, name) for name in ("CAP_PROP_POS_MSEC", "CAP_PROP_FRAME_TYPE", "CAP_PROP_PTS") if hasattr(cv2, name)
)


class Capture:
    """Answers from the loader's position where it can. For all else, a real capture decodes its way there.

    Once the caller has moved or changed it, it `is_taken`, and the loader reads the rest of the file from it.
    """

    def __init__(self, file: int, source: Source, opened: cv2.VideoCapture) -> None:
        self.file, self.position, self.is_taken = file, START, False
        self._source, self._decodes = source, False
        self._real: cv2.VideoCapture | MendedCapture = opened

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This satisfies `isinstance`. A true subclass of OpenCV's type corrupts the heap."""
        return cv2.VideoCapture

    def get(self, propId: int) -> float:  # noqa: N803  OpenCV's spelling.
        if not self.is_taken:
            if propId == cv2.CAP_PROP_POS_FRAMES and self._real.isOpened():
                return float(self.position.frames_read)
            if propId == cv2.CAP_PROP_POS_MSEC and self.position.stamp_ms is not None:
                return self.position.stamp_ms
            if propId in OF_THE_LAST_FRAME:
                self._catch_up()
        return self._real.get(propId)

    def set(self, propId: int, value: float) -> bool:  # noqa: N803
        is_refused = not self.is_taken and propId not in SEEKS and not self._real.set(propId, value)
        return False if is_refused else self._take().set(propId, value)

    def retrieve(self, *arguments: Any, **settings: Any) -> Any:
        self._catch_up()
        return self._real.retrieve(*arguments, **settings)

    def release(self) -> None:
        self.is_taken = True
        self._real.release()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("grab", "read", "open"):
            return lambda *arguments, **settings: getattr(self._take(), name)(*arguments, **settings)
        return getattr(self._real, name)

    def _take(self) -> cv2.VideoCapture | MendedCapture:
        if not (self.is_taken or self._decodes):
            self._reopen()
        self._catch_up()
        self.is_taken = True
        return self._real

    def _reopen(self) -> None:
        """Opens a capture that decodes. The first one has a single thread, and a fork may have shared it."""
        self._real, self._decodes = MendedCapture(self._source), True

    def _catch_up(self) -> None:
        if self.is_taken:
            return
        if not self._decodes and self.position.frames_read:
            self._reopen()
        real = self._real
        while isinstance(real, MendedCapture) and real.get(cv2.CAP_PROP_POS_FRAMES) < self.position.frames_read:
            if not (real.grab() or real.grab_past_damage()):
                break


def rest_of(capture: Capture, sampling: Sampling, last_seconds: float | None) -> Iterator[Decoded | Problem]:
    """Reads a taken capture as YOLOv5 does, and never ahead, since the caller may move it again."""
    picker = Picker(sampling._replace(stride=1, phase=0))
    if last_seconds is not None:
        picker.wants(0, last_seconds)
    while True:
        for _ in range(sampling.stride):
            grabbed = capture.grab()
        if not grabbed and capture.isOpened() and (grabbed := capture.grab_past_damage()):
            yield Problem(capture.file, f"damaged before frame {capture.get(cv2.CAP_PROP_POS_FRAMES):.0f}")
        frames_read, stamp_ms = int(capture.get(cv2.CAP_PROP_POS_FRAMES)), capture.get(cv2.CAP_PROP_POS_MSEC)
        number = max(frames_read - 1, 0)
        seconds = round(stamp_ms / 1000 or number / (capture.get(cv2.CAP_PROP_FPS) or 1), 6)
        if grabbed and not picker.wants(number, seconds):
            if picker.is_over:
                return
            continue
        if (image := capture.retrieve()[1]) is None:
            return
        yield Decoded(capture.file, Pictures.from_bgr(image), [Position(number, seconds, frames_read, stamp_ms)])
