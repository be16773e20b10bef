"""Gathers the frames of runs into batches."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from yolo_dali.decoders.events import Rendered
from yolo_dali.device.card import Card
from yolo_dali.loaders.batch import Batch, scaled
from yolo_dali.loaders.frame import Frame
from yolo_dali.pipeline.renderer import stack
from yolo_dali.video.sampling import Position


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


@dataclass
class _Group:
    """Frames of one shape, and how many bytes had come before the first."""

    since_bytes: int
    slices: list[Slice] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)


class Gathering:
    """The batches that are being filled. A still image waits for its like while `patience_bytes` of others come.

    That bounds memory, since a waiting image holds the buffers of those that were decoded with it.
    """

    def __init__(self, size: int, dtype: torch.dtype, card: Card | None, patience_bytes: int = 0) -> None:
        self._size, self._dtype, self._card, self._patience_bytes = size, dtype, card, patience_bytes
        self._groups: dict[tuple[int, int], _Group] = {}  # The oldest is first.
        self._count = self._nbytes = 0

    def missing(self, run: Rendered) -> int:
        """No slice of the run may have more frames."""
        group = self._groups.get(run.geometry.output_hw)
        return self._size - len(group.indices) if group else self._size

    def overdue(self, run: Rendered, is_still: bool) -> Batch | None:
        """A short batch that has to come before the run is added."""
        for shape, group in self._groups.items():
            if shape != run.geometry.output_hw:
                may_wait = is_still and self._nbytes - group.since_bytes < self._patience_bytes
                return None if may_wait else self._assemble(shape)
        return None

    def add(self, part: Slice, is_still: bool) -> Iterator[Batch]:
        while batch := self.overdue(part.run, is_still):
            yield batch
        group = self._groups.setdefault(shape := part.run.geometry.output_hw, _Group(self._nbytes))
        group.slices.append(part)
        group.indices += range(self._count, self._count + len(part.paths))
        self._count += len(part.paths)
        self._nbytes += part.run.nbytes * len(part.paths) // len(part.run.positions)
        if len(group.indices) == self._size:
            yield self._assemble(shape)

    def flush(self) -> Iterator[Batch]:
        return map(self._assemble, list(self._groups))

    def _assemble(self, shape: tuple[int, int]) -> Batch:
        group = self._groups.pop(shape)
        slices = group.slices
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
            group.indices,
        )
