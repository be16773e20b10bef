"""Our cameras, in the form of Ultralytics' `LoadStreams`."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from ultralytics.data import loaders
from ultralytics.utils.ops import clean_str

from yolo_dali.live.mailbox import View
from yolo_dali.loaders.frame import Frame
from yolo_dali.loaders.streams import LoadStreams
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime.errors import Unreadable
from yolo_dali.ultralytics.results import Foresee, Original, Originals

# The model runs for all cameras each time, so a batch waits this many frames for all to have something new.
PATIENCE_FRAMES = 1.5
EARLY_ROUNDS = 4  # On busy cores, an estimate of motion takes as long as three frames.

Round = tuple[list[int], Originals]


class CameraReader(LoadStreams):
    """`LoadStreams`, with Ultralytics' rules where they differ from YOLOv5's."""

    def __init__(self, sources: Any, **settings: Any) -> None:
        try:
            super().__init__(sources, output="torch", **settings)
        except Unreadable as error:
            raise ConnectionError(str(error)) from None
        self.card, self.budget_bytes = self._card, default_budget(self._card)
        self._fleet.mailbox.patience_frames = PATIENCE_FRAMES * self.vid_stride
        self._has_windows = False  # The predictor reads the keys.

    def next_frames(self) -> Round | None:
        """Returns the cameras that have a new frame, and those frames.

        The other cameras' letterboxes follow theirs, since a model's numbers depend on the size of its batch.
        """
        with self._busy:
            if not (views := self._collect()):
                return None
            fresh = [view for view in views if view.fresh]
            pictures = [view.arrival.picture for view in sorted(views, key=lambda view: not view.fresh)]
            agree = len({picture.format.shown_hw for picture in pictures}) == 1
            fit = self._fit if agree else self._fit._replace(auto=False)
            images: torch.Tensor = self._stacker.tensor([(p, fit.place(p.format.shown_hw)) for p in pictures])
        cameras = [self._fleet.slots.index(view.slot) for view in fresh]  # One that has never been up has no view.
        return cameras, Originals(map(self._original, fresh), lambda: images)

    def _original(self, view: View) -> Original:
        picture, arrived_at, number = view.arrival
        return Original(Frame(picture, self.card), picture.nbytes, number, self._epoch + arrived_at)


class Cameras(loaders.LoadStreams):
    """A batch has the cameras with a new frame. `rows` tells which they are."""

    mode = "stream"

    def __init__(self) -> None:
        """The predictor knows its `imgsz` only once it has a source, so `connect` comes later."""
        self.source_type = loaders.SourceTypes(stream=True)
        self.rows: list[int] = []
        self.count = -1
        self.foresee: Foresee | None = None
        self.shapes: dict[int, tuple[int, ...]] = {}  # Each camera has the shape of its last tracked frame here.

    def connect(self, sources: Any, **settings: Any) -> None:
        self.reader = reader = CameraReader(sources, **settings)
        self.bs, self._is_buffered = len(reader), settings["buffer"]
        is_named = isinstance(sources, Mapping)
        self.sources = [name if is_named else clean_str(name).replace(os.sep, "_") for name in reader.sources]

    @property
    def fps(self) -> list[float]:
        return self.reader.fps

    @property
    def frames(self) -> list[float]:
        return self.reader.frames

    def __iter__(self) -> Iterator[tuple[list[str], Originals, list[str]]]:
        """Yields the batches. With a buffer, it takes the next ones early, since every frame waits anyway."""
        is_early = self.foresee and self._is_buffered
        rounds = _taken_early(self._next_frames, self.reader.device) if is_early else iter(self._next_frames, None)
        for self.count, (self.rows, originals) in enumerate(rounds):
            yield [self.sources[camera] for camera in self.rows], originals, [""] * len(originals)

    def _next_frames(self) -> Round | None:
        if (taken := self.reader.next_frames()) and self.foresee:
            for camera, original in zip(*taken, strict=True):
                self.foresee(camera, "", [original])
        return taken

    def close(self) -> None:
        self.reader.close()


def _taken_early(take: Callable[[], Round | None], device: torch.device) -> Iterator[Round]:
    """Yields rounds that a thread has taken while the caller was at work. Closing the cameras ends the thread."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def take_on_callers_stream() -> Round | None:
        with torch.cuda.stream(stream):
            return take()

    thread = ThreadPoolExecutor(1, "yolo_dali cameras")
    try:
        upcoming = deque(thread.submit(take_on_callers_stream) for _ in range(EARLY_ROUNDS))
        while taken := upcoming.popleft().result():
            upcoming.append(thread.submit(take_on_callers_stream))
            yield taken
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
