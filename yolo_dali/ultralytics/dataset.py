"""Our files, in the form and by the rules of Ultralytics' `LoadImagesAndVideos`."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import torch
from ultralytics.data.loaders import LoadImagesAndVideos
from ultralytics.utils import LOGGER
from ultralytics.utils.patches import imread

from yolo_dali.ahead.lookahead import Place, Upcoming
from yolo_dali.decoders.events import Decoder, Event, Opened, Problem, Rendered, Routed
from yolo_dali.loaders.base import Loader, Size
from yolo_dali.loaders.batch import Gathering, Slice, one_behind
from yolo_dali.loaders.frame import Frame
from yolo_dali.loaders.passes import Pass
from yolo_dali.pipeline.finish import Outputs
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.pipeline.videos import Video
from yolo_dali.render.geometry import PAD_GREY
from yolo_dali.render.letterbox import letterbox_on_host
from yolo_dali.render.pictures import Pictures
from yolo_dali.render.renderer import stack
from yolo_dali.sources.content import JPEG_END, JPEG_START
from yolo_dali.ultralytics.results import Foresee, Original, Originals
from yolo_dali.video.sampling import START, Sampling

TheirBatch = tuple[list[str], Originals, list[str]]
Prepared = tuple[list[Slice], Originals]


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
            return decoder.is_fallback and _is_unfinished_jpeg(self.files[event.file])
        return isinstance(event, Problem) and event.lost == "all"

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
        return file.read(3) == JPEG_START and os.pread(file.fileno(), 2, os.path.getsize(path) - 2) != JPEG_END


def _originals(slices: Sequence[Slice], reader: Reader) -> Iterator[Original]:
    for run, start, stop, *_ in slices:
        assert run.pictures
        for index, (number, seconds, *_) in enumerate(run.positions[start:stop], start):
            yield Original(Frame(run.pictures, reader.card, index), run.pictures.format.nbytes, number, seconds)


def _letterboxes(slices: Sequence[Slice], reader: Reader) -> torch.Tensor:
    """Returns a batch's letterboxes. If the pictures have several shapes, all get the full size."""
    if len({part.run.geometry.source_hw for part in slices}) == 1:
        return stack([part.images for part in slices], reader.card)
    return torch.cat([_at_full_size(part, reader) for part in slices])


def _at_full_size(part: Slice, reader: Reader) -> torch.Tensor:
    tight = part.run.geometry
    full = reader.fit._replace(auto=False).place(tight.source_hw)
    top, left = full.top - tight.top, full.left - tight.left
    rows, columns = (wide - narrow for wide, narrow in zip(full.output_hw, tight.output_hw, strict=True))
    images = stack([part.images], reader.card)
    return torch.nn.functional.pad(images, (left, columns - left, top, rows - top), value=PAD_GREY)


class Dataset(LoadImagesAndVideos):
    """Takes over from Ultralytics' loader, once that has found the files.

    On CUDA the predictor may iterate on another thread, and reads `mode` and `fps` from a shallow copy for each batch.
    With `frames_ahead`, it reads so many frames at a time, and gives them one by one.
    """

    def __init__(self, theirs: LoadImagesAndVideos, reader: Reader) -> None:
        theirs.close()
        self.__dict__.update(vars(theirs))
        self.reader, self.count, self.frame, self.frames_ahead = reader, 0, 0, 0
        self.foresee: Foresee | None = None

    def __iter__(self) -> Iterator[TheirBatch]:
        video, groups = None, self._groups()
        if self.frames_ahead or self.foresee:
            groups = one_behind(groups)
        for slices, originals in itertools.chain.from_iterable(groups):
            paths, run = [path for part in slices for path in part.paths], slices[0].run
            if run.files:
                numbers = [file + 1 for part in slices for file in part.run.files[part.start : part.stop]]
                self.mode, self.count = "image", numbers[-1]
                labels = [f"image {number}/{self.nf}" for number in numbers]
            else:
                # The reader's own attributes may have moved on to the next video.
                before, video = self.frame if run.file == video else 0, run.file
                self.mode, self.count, self.frame = "video", video, before + len(paths)
                self.fps, self.frames = self.reader.headers[video]
                labels = [
                    f"video {video + 1}/{self.nf} (frame {n + 1}/{self.frames})" for n in range(before, self.frame)
                ]
            prefixes = [f"{label} {path}: " for label, path in zip(labels, paths, strict=True)]
            yield paths, originals, prefixes
        self.count = self.nf

    def close(self) -> None:
        self.reader.close()

    def _groups(self) -> Iterator[list[Prepared]]:
        """Yields lists of the batches that are read together."""
        reader, last = self.reader, None
        for slices in reader.slices(self.frames_ahead or self.bs):
            originals = list(_originals(slices, reader))
            if self.foresee and not slices[0].run.files:
                self.foresee(0, slices[0].paths[0], originals)
            if not self.frames_ahead:
                yield [(slices, Originals(originals, partial(_letterboxes, slices, reader)))]
                continue
            group: list[Prepared] = []
            for _, alike in itertools.groupby(slices, lambda part: part.run.geometry.source_hw):
                parts = list(alike)
                upcoming = Upcoming([part.images for part in parts])
                if last and last.shape == upcoming.shape:
                    last.following = upcoming
                for row, frame in enumerate(frame for part in parts for frame in _each_frame(part)):
                    own = Originals([originals[len(group)]], partial(_letterboxes, [frame], reader))
                    own.place, last = Place(upcoming, row), upcoming
                    group.append(([frame], own))
            yield group


def _each_frame(part: Slice) -> Iterator[Slice]:
    return (Slice(part.run, at, at + 1, [path]) for at, path in enumerate(part.paths, part.start))
