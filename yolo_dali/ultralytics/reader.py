"""One pass over Ultralytics' list of files, giving the frames that its own loader gives."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import torch
from ultralytics.utils import LOGGER
from ultralytics.utils.patches import imread

from yolo_dali.decoders.events import Decoder, Event, Opened, Problem, Rendered, Routed
from yolo_dali.loaders.base import Loader
from yolo_dali.loaders.passes import Pass
from yolo_dali.pipeline.finish import Outputs
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.pipeline.videos import Video
from yolo_dali.render.letterbox import letterbox_on_host
from yolo_dali.render.pictures import Pictures
from yolo_dali.video.sampling import START, Sampling

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"

log = logging.getLogger("yolo_dali")


class NextVideo(NamedTuple):
    file: int
    capture: cv2.VideoCapture


class Reader(Loader):
    """`files` has the images first."""

    def __init__(
        self, files: Sequence[str], images: int, size_hw: Sequence[int], stride: int, auto: bool, device: torch.device
    ) -> None:
        super().__init__(size_hw, stride, auto, None, device, "torch")
        self._files, self._images = files, images
        self._pass: Pass | None = None
        self.fit, self.card = self._fit, self._card
        self.budget_bytes = default_budget(self.card)
        self.decoders: dict[str, Decoder] = {}

    def read(self, vid_stride: int) -> Iterator[NextVideo | Rendered]:
        self.close()
        files, sampling = list(enumerate(self._files)), Sampling(vid_stride, phase=vid_stride - 1)
        videos = [Video(index, path, sampling, with_capture=True) for index, path in files[self._images :]]
        self._pass = Pass([*files[: self._images], *videos], Outputs(self.fit), self._placed(), self.budget_bytes)
        for event in iter(self._pass.next_event, None):
            path = self._files[event.file]
            if isinstance(event, Routed):
                self.decoders[path] = event.decoder
                self._report_fallback(path, event.decoder)
            elif isinstance(event, Opened):
                assert event.capture
                yield NextVideo(event.file, event.capture)
            elif event.file < self._images and _may_differ(event, path):
                yield from self._read_as_ultralytics_does(event.file)
            elif isinstance(event, Problem):
                log.warning("%s: %s", path, event.cause)
            elif isinstance(event, Rendered):
                if event.file < self._images:
                    paths = self._files[event.file : event.file + len(event.positions)]
                    self.decoders |= dict.fromkeys(paths, self.decoders[path])
                yield event

    def close(self) -> None:
        if self._pass:
            self._pass.close()

    def _read_as_ultralytics_does(self, file: int) -> Iterator[Rendered]:
        if (pixels := imread(self._files[file])) is None:
            LOGGER.warning(f"Image Read Error {self._files[file]}")
            return
        geometry = self.fit.place(pixels.shape[:2])
        planes = letterbox_on_host(pixels, geometry).transpose(2, 0, 1)[None, ::-1].copy()
        yield Rendered(file, (START,), geometry, torch.from_numpy(planes).to(self.device), Pictures.from_bgr(pixels))


def _may_differ(event: Event, path: str) -> bool:
    """We have OpenCV read the file, and Ultralytics gives it the bytes. They part on some bad files."""
    if isinstance(event, Rendered):
        return event.pictures is not None and event.pictures.on_host and _is_unfinished_jpeg(path)
    return isinstance(event, Problem) and event.unreadable


def _is_unfinished_jpeg(path: str) -> bool:
    with open(path, "rb") as file:
        if file.read(2) != JPEG_START:
            return False
        file.seek(-2, os.SEEK_END)
        return file.read() != JPEG_END
