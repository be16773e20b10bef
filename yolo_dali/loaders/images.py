"""`LoadImages`: files in, YOLOv5's 5-tuples or batches out."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import psutil
import torch

from yolo_dali import arguments
from yolo_dali.events import Decoder, Event, Opened, Problem, Routed
from yolo_dali.image.opencv import ImageFile
from yolo_dali.loaders.base import Device, Loader, Output, Size, Transforms, refuse_if_inherited
from yolo_dali.loaders.batch import Batch
from yolo_dali.loaders.capture import Capture, rest_of
from yolo_dali.pipeline.ordered import Budget
from yolo_dali.pipeline.reading import ReadAhead, Rendered, Wants, render
from yolo_dali.pipeline.region import stack
from yolo_dali.pipeline.renderer import Renderer
from yolo_dali.pipeline.videos import Video
from yolo_dali.sources import PathLike, find_files
from yolo_dali.video.capture import open_capture
from yolo_dali.video.sampling import Sampling

Item = tuple[str, Any, Any, cv2.VideoCapture | None, str]
FROM_CAPTURE = ("cap", "frames", "orientation")
TAKEN = "the caller has moved or changed `cap`"

log = logging.getLogger("yolo_dali")


class LoadImages(Loader):
    """Iterates over images and videos as YOLOv5's `LoadImages` does, and yields the same bytes.

    Each item is `(path, im, im0, cap, s)`. docs/api.md describes the arguments and attributes.
    """

    def __init__(
        self,
        path: PathLike | Sequence[PathLike],
        img_size: Size = 640,
        stride: int = 32,
        auto: bool = True,
        transforms: Transforms = None,
        vid_stride: int = 1,
        *,
        device: Device = None,
        output: Output = "numpy",
        fallback: bool = True,
        interval: float | None = None,
        shard_id: int = 0,
        num_shards: int = 1,
        memory_budget: int | None = None,
        on_error: str = "raise",
    ) -> None:
        self.vid_stride = arguments.whole("vid_stride", vid_stride)
        self._interval = None if interval is None else arguments.seconds("interval", interval)
        if self._interval and self.vid_stride != 1:
            raise ValueError(f"give interval or vid_stride, not both; got {interval!r} and {vid_stride!r}")
        num_shards = arguments.whole("num_shards", num_shards)
        shard_id = arguments.whole("shard_id", shard_id, 0, num_shards - 1)
        self._budget = None if memory_budget is None else arguments.whole("memory_budget (bytes)", memory_budget)
        self._skips_errors = arguments.choice("on_error", on_error, "raise", "skip") == "skip"
        super().__init__(img_size, stride, auto, transforms, device, output, fallback)

        images, videos = find_files(path)
        positions = range(shard_id, len(images) + len(videos), num_shards)
        self.files = (images + videos)[shard_id::num_shards]
        self.nf = len(self.files)
        self.video_flag = [position >= len(images) for position in positions]
        # YOLOv5 ends a stride on a wanted frame in the source's first video, and starts on one in the others.
        self._late_video = positions.index(len(images)) if len(images) in positions else None

        self.decoders: dict[str, Decoder] = {}
        self.skipped: dict[str, str] = {}
        self.timestamp = 0.0
        self._pass: ReadAhead | None = None
        self._taken: Iterator[Event] | None = None
        self._batched = False
        self._rewind()

    def __getattr__(self, name: str) -> Any:
        """YOLOv5 opens the first video in its constructor. That decodes a frame, so we wait until it is needed."""
        if name not in FROM_CAPTURE or not any(self.video_flag):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        first = self.video_flag.index(True)
        self._show(first, open_capture(self.files[first], threads=1))
        return vars(self)[name]

    def __len__(self) -> int:
        return self.nf

    def __iter__(self) -> Iterator[Item]:
        self._start(batched=False)
        return iter(self.__next__, None)

    def __next__(self) -> Item:
        if self._pass is None or self._batched:
            self._start(batched=False)
        frame = self._next_frame()
        if frame is None:
            raise StopIteration
        path, place = self.files[frame.file], f"{frame.file + 1}/{self.nf}"
        if self.transforms:
            image = self.transforms(frame.original if self._as_arrays else frame.original.copy())
        else:
            image = frame.image if self._as_arrays else stack([frame.image], self._card)[0]
        label = f"video {place} ({self.frame}/{self.frames})" if self.mode == "video" else f"image {place}"
        return path, image, frame.original, self.cap, f"{label} {path}: "

    def batches(self, size: int, dtype: torch.dtype = torch.uint8) -> Iterator[Batch]:
        """Starts afresh, and yields the frames in batches. A batch ends early where the shape changes.

        With a float `dtype`, values are scaled to 0..1 exactly as detect.py scales them.
        """
        size = arguments.whole("size", size)
        arguments.choice("dtype", dtype, torch.uint8, torch.float16, torch.float32)
        if self.transforms:
            raise ValueError("batches() holds letterboxed images, so it cannot be used with transforms")
        self._start(batched=True)
        return self._batches(size, dtype)

    def close(self) -> None:
        """Stops reading and frees threads, files and GPU memory. Iterating again starts afresh."""
        if self._pass:
            self._pass.close()
            self._taken = None
            self._release_capture()
        else:
            self._rewind()

    def _rewind(self) -> None:
        self.mode, self.count = "image", 0
        self._video: int | None = None
        self._release_capture()
        if any(self.video_flag):
            self.frame = 0
            for name in FROM_CAPTURE:
                vars(self).pop(name, None)
        else:
            self.cap: Any = None

    def _start(self, batched: bool) -> None:
        if self._pass:  # Until then, a seek of `cap` holds.
            self.close()
            self._rewind()
        self._batched = batched
        self._read_from(0)

    def _read_from(self, first: int) -> None:
        images, videos = [], []
        for index in range(first, self.nf):
            if self.video_flag[index]:
                videos.append(Video(index, self.files[index], self._sampling(index), with_capture=not self._batched))
            else:
                images.append(ImageFile(index, self.files[index]))
        self._pass = ReadAhead(images, videos, self._wants(), self._memory_budget(), self._card, self._decode_on())
        self._pass.crew.stop_with(self)

    def _sampling(self, file: int) -> Sampling:
        return Sampling(self.vid_stride, self.vid_stride - 1 if file == self._late_video else 0, self._interval)

    def _wants(self) -> Wants:
        return Wants(self._fit, letterbox=not self.transforms, arrays=self._as_arrays and not self._batched)

    def _memory_budget(self) -> Budget:
        if self._budget:
            return Budget(self._budget)
        free_bytes = min(psutil.virtual_memory().available, self._card.free_bytes() if self._card else math.inf)
        return Budget(int(free_bytes) // 4)

    def _next_event(self) -> Event | None:
        if self._pass is None:
            return None
        refuse_if_inherited(self._pass.crew)
        capture = vars(self).get("cap")
        if capture and capture.is_taken and capture.file == self._video and not self._pass.crew.stopped:
            self._pass.close()
            self._taken = self._read_taken(capture)
        if self._taken:
            if event := next(self._taken, None):
                return event
            first, self._taken, self._video = (self._video or 0) + 1, None, None
            self._read_from(first)
        return self._pass.next_event()

    def _read_taken(self, capture: Capture) -> Iterator[Event]:
        frames = rest_of(capture, self._sampling(capture.file), self.timestamp if self.frame else None)
        with contextlib.closing(Renderer(self._card, 1)) as renderer:
            for index, frame in enumerate(frames):
                if not index:
                    yield Routed(frame.file, Decoder("opencv", TAKEN, frame.number))
                yield from render(renderer, self._card, self._wants(), [frame])

    def _next_frame(self) -> Rendered | None:
        """Moves the attributes on to the next frame, and reports what happened on the way there."""
        while event := self._next_event():
            path, is_video = self.files[event.file], self.video_flag[event.file]
            self.mode, self.count = ("video", event.file) if is_video else ("image", event.file + 1)
            if isinstance(event, Rendered):
                if is_video:
                    self.frame += 1
                    if self._shows(event.file):
                        self.cap.position = event.position
                self.timestamp = event.seconds
                return event
            if isinstance(event, Opened) and event.file != self._video:
                self._video, self.frame = event.file, 0
                if event.capture and not self._shows(event.file):
                    self._show(event.file, event.capture)
            elif isinstance(event, Routed):
                self.decoders[path] = event.decoder
                self._own_up(path, event.decoder)
            elif isinstance(event, Problem):
                self._report(path, event, is_video)
        self.count, self._video = self.nf, None
        self._release_capture()
        return None

    def _release_capture(self) -> None:
        if capture := vars(self).get("cap"):
            capture.release()

    def _shows(self, file: int) -> bool:
        return getattr(vars(self).get("cap"), "file", None) == file

    def _show(self, file: int, capture: cv2.VideoCapture) -> None:
        self._release_capture()
        self.cap = Capture(file, self.files[file], capture)
        count, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        by_time = self._interval and rate > 0 and min(math.ceil(count / rate / self._interval), count)
        self.frames = int(by_time or count / self.vid_stride)
        self.orientation = int(capture.get(cv2.CAP_PROP_ORIENTATION_META))

    def _report(self, path: str, problem: Problem, is_video: bool) -> None:
        if not problem.unreadable:
            log.warning("%s: %s", path, problem.cause)
        elif is_video or self._skips_errors:
            self.skipped[path] = problem.cause
            log.warning("%s is skipped: %s", path, problem.cause)
        else:
            raise AssertionError(f"Image Not Found {path}: {problem.cause}")

    def _batches(self, size: int, dtype: torch.dtype) -> Iterator[Batch]:
        held: list[Rendered] = []
        while True:
            try:
                frame = self._next_frame()
            except Exception:
                if held:
                    yield self._batch(held, dtype)
                raise
            if held and (frame is None or frame.geometry.output_hw != held[0].geometry.output_hw):
                yield self._batch(held, dtype)
                held = []
            if frame is None:
                return
            held.append(frame)
            if len(held) == size:
                yield self._batch(held, dtype)
                held = []

    def _batch(self, frames: list[Rendered], dtype: torch.dtype) -> Batch:
        images = stack([frame.image for frame in frames], self._card)
        return Batch(
            images if dtype == torch.uint8 else images.to(dtype).div_(255),
            [self.files[frame.file] for frame in frames],
            [frame.number for frame in frames],
            [frame.seconds for frame in frames],
            [frame.geometry for frame in frames],
            [frame.original for frame in frames],
        )
