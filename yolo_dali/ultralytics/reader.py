"""One pass over Ultralytics' list of files, giving the frames that its own loader gives."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import torch
from ultralytics.data.loaders import LoadImagesAndVideos
from ultralytics.utils import LOGGER
from ultralytics.utils.patches import imread

from yolo_dali.decoders.events import Decoder, Event, Problem, Rendered
from yolo_dali.loaders.batching import Gathering, Slice
from yolo_dali.loaders.images import LoadImages
from yolo_dali.loaders.passes import Pass
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.render.letterbox import letterbox_on_host
from yolo_dali.render.pictures import Pictures
from yolo_dali.sources.finding import Inputs
from yolo_dali.video.sampling import START, Sampling

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"


class Header(NamedTuple):
    fps: float
    frames: int


class Reader(LoadImages):
    """`LoadImages`, with Ultralytics' rules where they differ from YOLOv5's."""

    def __init__(self, theirs: LoadImagesAndVideos, **settings: Any) -> None:
        self._found = [(path, "image" if file < theirs.ni else "video") for file, path in enumerate(theirs.files)]
        super().__init__([], vid_stride=theirs.vid_stride, output="torch", **settings)
        self.fit, self.card = self._fit, self._card
        self.budget_bytes = self._budget = default_budget(self.card)
        self.headers: dict[int, Header] = {}  # Of the videos so far.

    def slices(self, size: int) -> Iterator[list[Slice]]:
        """Those of each batch. It has still images of any shapes, or frames of one video."""
        own = self._start(batched=False)  # That opens the captures.
        gathering = Gathering(size, lambda run: None if run.files else run.file, lambda slices, _: slices)
        return own.closed_at_error(self._batches(own, gathering, None))

    def _find(self, path: Inputs) -> Sequence[tuple[str, str]]:
        return self._found

    def _sampling_of(self, file: int) -> Sampling:
        return self._sampling._replace(phase=self.vid_stride - 1)

    def _show(self, file: int, capture: cv2.VideoCapture) -> None:
        if not capture.isOpened():
            raise FileNotFoundError(f"Failed to open video {self.files[file]}")
        super()._show(file, capture)
        self.headers[file] = Header(capture.get(cv2.CAP_PROP_FPS), self.frames)

    def _next_run(self, own: Pass) -> Rendered | None:
        while (run := super()._next_run(own)) and not self._usable_frames(run):
            own.run = None
        return run

    def _use(self, own: Pass, run: Rendered, most: int) -> Slice:
        return super()._use(own, run, min(most, self._usable_frames(run)))

    def _usable_frames(self, run: Rendered) -> int:
        """Ultralytics ends a video at the count in its header, or at the first failed read, even in mid-stride."""
        if run.files:
            return len(run.files)
        if run.positions[0].frames_read <= run.positions[0].number:
            return 0
        return self.frames - self.frame if self.frames > 0 else len(run.positions)

    def _next_event(self, own: Pass) -> Event | None:
        while (event := super()._next_event(own)) and self._may_differ(event):
            if isinstance(event, Problem):
                self._decoder = Decoder("opencv", event.cause)
            if run := self._read_as_ultralytics_does(event.file):
                return run
        return event

    def _may_differ(self, event: Event) -> bool:
        """We have OpenCV read an image's file, and Ultralytics gives it the bytes. They part on some bad files."""
        if self.video_flag[event.file]:
            return False
        if isinstance(event, Rendered):
            return self._decoder.is_fallback and _is_unfinished_jpeg(self.files[event.file])
        return isinstance(event, Problem) and event.unreadable

    def _read_as_ultralytics_does(self, file: int) -> Rendered | None:
        if (pixels := imread(self.files[file])) is None:
            LOGGER.warning(f"Image Read Error {self.files[file]}")
            return None
        geometry = self.fit.place(pixels.shape[:2])
        planes = letterbox_on_host(pixels, geometry).transpose(2, 0, 1)[None, ::-1].copy()
        images = torch.from_numpy(planes).to(self.device)
        return Rendered(file, (START,), geometry, images, Pictures.from_bgr(pixels), files=[file])


def _is_unfinished_jpeg(path: str) -> bool:
    with open(path, "rb") as file:
        if file.read(2) != JPEG_START:
            return False
        file.seek(-2, os.SEEK_END)
        return file.read() != JPEG_END
