"""One pass over Ultralytics' list of files, giving the frames that its own loader gives."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import torch
from ultralytics.data.loaders import LoadImagesAndVideos
from ultralytics.utils import LOGGER
from ultralytics.utils.patches import imread

from yolo_dali.decoders.events import Decoder, Event, Opened, Problem, Rendered, Routed
from yolo_dali.decoders.opencv_image import is_cut_off_jpeg
from yolo_dali.loaders.base import Loader, Size
from yolo_dali.loaders.batching import Gathering, Slice
from yolo_dali.loaders.passes import Pass
from yolo_dali.pipeline.finish import Outputs
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.pipeline.videos import Video
from yolo_dali.render.letterbox import letterbox_on_host
from yolo_dali.render.pictures import Pictures
from yolo_dali.video.sampling import START, Sampling


class Header(NamedTuple):
    fps: float
    frames: int


class Reader(Loader):
    """A loader beside `LoadImages`. It reads the same `Pass` of events, by Ultralytics' rules in place of YOLOv5's."""

    def __init__(
        self, theirs: LoadImagesAndVideos, img_size: Size, stride: int, auto: bool, device: torch.device
    ) -> None:
        super().__init__(img_size, stride, auto, None, device, "torch")
        self.files, self.fit, self.card = theirs.files, self._fit, self._card
        self.budget_bytes = default_budget(self.card)
        self.decoders: dict[str, Decoder] = {}
        self.headers: dict[int, Header] = {}  # Each video that has been opened has one.
        self._image_count, self._sampling = theirs.ni, Sampling(theirs.vid_stride, phase=theirs.vid_stride - 1)
        self._pass: Pass | None = None

    def slices(self, size: int) -> Iterator[list[Slice]]:
        """Yields each batch's slices. A batch has still images of any shapes, or frames of one video."""
        self.close()
        items = [
            (file, path) if file < self._image_count else Video(file, path, self._sampling, with_capture=True)
            for file, path in enumerate(self.files)
        ]
        self._pass = Pass(items, Outputs(self.fit), self._placed(), self.budget_bytes)
        gathering = Gathering(size, lambda run: None if run.files else run.file, lambda slices, _: slices)
        return self._pass.closed_at_error(gathering.to_the_end(gathering.add_all(self._usable_frames(self._pass))))

    def close(self) -> None:
        if self._pass:
            self._pass.close()

    def _usable_frames(self, own: Pass) -> Iterator[Slice]:
        decoder, frames_left = Decoder("opencv"), 0
        for event in iter(own.next_event, None):
            path = self.files[event.file]
            if isinstance(event, Opened):
                self.headers[event.file] = header = self._header(event.capture, path)
                frames_left = header.frames if header.frames > 0 else sys.maxsize  # Ultralytics ends a video there.
            elif isinstance(event, Routed):
                self.decoders[path] = decoder = event.decoder
                self._report_fallback(path, decoder)
            elif self._may_differ(event, decoder):
                self.decoders[path] = Decoder("opencv", event.cause) if isinstance(event, Problem) else decoder
                if run := self._read_as_ultralytics_does(event.file):
                    yield Slice(run, 0, 1, [path])
            elif isinstance(event, Problem):
                event.warn(path)
            elif isinstance(event, Rendered) and event.files:
                self.decoders |= dict.fromkeys(paths := [self.files[file] for file in event.files], decoder)
                yield Slice(event, 0, len(paths), paths)
            # Ultralytics also ends a video at its first failed read, even in mid-stride.
            elif isinstance(event, Rendered) and event.positions[0].frames_read > event.positions[0].number:
                count = min(len(event.positions), frames_left)
                frames_left -= count
                yield Slice(event, 0, count, [path] * count)

    def _header(self, capture: cv2.VideoCapture | None, path: str) -> Header:
        if not (capture and capture.isOpened()):
            raise FileNotFoundError(f"Failed to open video {path}")
        return Header(capture.get(cv2.CAP_PROP_FPS), int(capture.get(cv2.CAP_PROP_FRAME_COUNT) / self._sampling.stride))

    def _may_differ(self, event: Event, decoder: Decoder) -> bool:
        """Tells a bad image on which we may differ: we have OpenCV read its file, and Ultralytics its bytes."""
        if event.file >= self._image_count:
            return False
        if isinstance(event, Rendered):
            return decoder.is_fallback and is_cut_off_jpeg(self.files[event.file])
        return isinstance(event, Problem) and event.lost == "all"

    def _read_as_ultralytics_does(self, file: int) -> Rendered | None:
        if (pixels := imread(self.files[file])) is None:
            LOGGER.warning(f"Image Read Error {self.files[file]}")
            return None
        geometry = self.fit.place(pixels.shape[:2])
        planes = letterbox_on_host(pixels, geometry).transpose(2, 0, 1)[None, ::-1].copy()
        images = torch.from_numpy(planes).to(self.device)
        return Rendered(file, (START,), geometry, images, Pictures.from_bgr(pixels), files=[file])
