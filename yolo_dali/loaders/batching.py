"""Gathers the frames of runs into batches."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from yolo_dali.device.card import Card
from yolo_dali.events import Position, Rendered
from yolo_dali.loaders.batch import Batch, scaled
from yolo_dali.loaders.frame import Frame
from yolo_dali.pipeline.renderer import stack


class Slice(NamedTuple):
    """Some frames of a run."""

    run: Rendered
    start: int
    stop: int
    paths: list[str]
    fps: float = 0.0

    @property
    def positions(self) -> Sequence[Position]:
        return self.run.positions[self.start : self.stop]

    @property
    def images(self) -> torch.Tensor:
        images = self.run.images
        assert images is not None
        return images if self.stop - self.start == len(self.run.positions) else images[self.start : self.stop]

    def by_crop(self) -> list[Slice]:
        """Each frame's crops, in turn."""
        frames = enumerate(self.paths, self.start)
        return [Slice(crop, at, at + 1, [path], self.fps) for at, path in frames for crop in self.run.crops] or [self]


class Gathering:
    """The batch that is being filled. It takes no slice with more frames than it is `missing`."""

    def __init__(self, size: int, dtype: torch.dtype, card: Card | None) -> None:
        self._size, self._dtype, self._card = size, dtype, card
        self._held: list[Slice] = []
        self.missing = size

    def is_of_another_shape(self, run: Rendered) -> bool:
        return bool(self._held) and run.geometry.output_hw != self._held[0].run.geometry.output_hw

    def add(self, part: Slice) -> Iterator[Batch]:
        if self.is_of_another_shape(part.run):
            yield from self.flush()
        self._held.append(part)
        self.missing -= len(part.paths)
        if not self.missing:
            yield from self.flush()

    def flush(self) -> Iterator[Batch]:
        if self._held:
            yield self._assemble()

    def _assemble(self) -> Batch:
        slices, self._held, self.missing = self._held, [], self._size
        images = stack([part.images for part in slices], self._card)
        positions = [position for part in slices for position in part.positions]
        frames = [(part.run, index) for part in slices for index in range(part.start, part.stop)]
        original = functools.cache(Frame)  # A picture's crops share one, so that a pickle holds it once.
        return Batch(
            scaled(images, self._dtype),
            [path for part in slices for path in part.paths],
            [position.number for position in positions],
            [position.seconds for position in positions],
            [run.geometry for run, _ in frames],
            [original(run.pictures, self._card, index) for run, index in frames if run.pictures is not None],
            [part.fps for part in slices for _ in part.paths],
        )
