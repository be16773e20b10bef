"""An annotated video. OpenCV's writer reports no failure, so this looks for them."""

from __future__ import annotations

import errno
import logging
import os
import shutil
from pathlib import Path

import cv2

from yolo_dali.render.pictures import Pixels
from yolo_dali.video.capture import open_capture

INDEX_BYTES_PER_FRAME, BUFFERED_BYTES = 32, 2**19

log = logging.getLogger("yolo_dali")


class Movie:
    def __init__(self, path: Path, fps: float, size_hw: tuple[int, ...]) -> None:
        self.path, self._frames = path, 0
        path.touch()  # Gives the system's reason where it cannot be written.
        self._writer = cv2.VideoWriter(os.fsencode(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, size_hw[::-1])  # type: ignore[call-overload]

    def write(self, picture: Pixels) -> None:
        """Stops while there is still room for the index, without which nothing plays."""
        disk = shutil.disk_usage(self.path.parent)
        if disk.total and disk.free < picture.nbytes + BUFFERED_BYTES + INDEX_BYTES_PER_FRAME * self._frames:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
        self._writer.write(picture)
        self._frames += 1

    def close(self) -> None:
        was_open = self._writer.isOpened()
        self._writer.release()
        if not self._frames:
            return
        held = max(int(open_capture(str(self.path), threads=1).get(cv2.CAP_PROP_FRAME_COUNT)), 0) if was_open else 0
        if was_open and not held:
            raise OSError(f"{self.path} could not be finished; the disk or your quota may be full")
        if held != self._frames:
            log.warning(
                "%s holds %d of its %d frames: OpenCV refused their size or rate", self.path, held, self._frames
            )
