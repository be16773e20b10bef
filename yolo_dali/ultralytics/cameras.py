"""Our cameras, in the form of Ultralytics' `LoadStreams`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ultralytics.data import loaders
from ultralytics.utils.ops import clean_str

from yolo_dali.live.mailbox import View
from yolo_dali.loaders.frame import Frame
from yolo_dali.loaders.streams import LoadStreams
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime.errors import Unreadable
from yolo_dali.ultralytics.results import Original, Originals

# The model runs for all cameras each time, so a batch waits this many frames for all to have something new.
PATIENCE_FRAMES = 1.5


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

    def next_frames(self) -> tuple[list[int], Originals] | None:
        """The cameras that have a new frame, and those frames.

        The other cameras' letterboxes follow theirs, since a model's numbers depend on the size of its batch.
        """
        with self._busy:
            if not (views := self._collect()):
                return None
            fresh = [camera for camera, view in enumerate(views) if view.fresh]
            pictures = [view.arrival.picture for view in sorted(views, key=lambda view: not view.fresh)]
            agree = len({picture.format.shown_hw for picture in pictures}) == 1
            fit = self._fit if agree else self._fit._replace(auto=False)
            images: torch.Tensor = self._stacker.tensor([(p, fit.place(p.format.shown_hw)) for p in pictures])
        return fresh, Originals([self._original(views[camera]) for camera in fresh], lambda: images)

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
        self.shapes: dict[int, tuple[int, ...]] = {}  # Of each camera's last tracked frame.

    def connect(self, sources: Any, **settings: Any) -> None:
        self.reader = reader = CameraReader(sources, **settings)
        self.bs, self.fps, self.frames = len(reader), reader.fps, reader.frames
        is_named = isinstance(sources, Mapping)
        self.sources = [name if is_named else clean_str(name).replace(os.sep, "_") for name in reader.sources]

    @property
    def count(self) -> int:
        return self.reader.count

    def __iter__(self) -> Iterator[tuple[list[str], Originals, list[str]]]:
        for self.rows, originals in iter(self.reader.next_frames, None):  # noqa: B020
            yield [self.sources[camera] for camera in self.rows], originals, [""] * len(originals)

    def close(self) -> None:
        self.reader.close()
