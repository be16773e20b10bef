"""Gathers the frames of runs into batches."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch

from yolo_dali.decoders.events import Rendered
from yolo_dali.device.card import Card
from yolo_dali.loaders.batch import Batch, scaled
from yolo_dali.loaders.frame import Frame
from yolo_dali.render.renderer import stack
from yolo_dali.video.sampling import Position

T = TypeVar("T")


class Slice(NamedTuple):
    """Some frames of a run. Without `indices`, they are the next ones of an ordered pass."""

    run: Rendered
    start: int
    stop: int
    paths: list[str]
    fps: float = 0.0
    indices: Sequence[int] = ()

    @property
    def positions(self) -> Sequence[Position]:
        return self.run.positions[self.start : self.stop]

    @property
    def images(self) -> torch.Tensor:
        images = self.run.images
        assert images is not None
        return images if self.stop - self.start == len(self.run.positions) else images[self.start : self.stop]

    def split(self, count: int) -> tuple[Slice, Slice]:
        """Splits the slice after so many frames."""
        middle = min(self.start + count, self.stop)
        head = self._replace(stop=middle, paths=self.paths[:count])
        return head, self._replace(start=middle, paths=self.paths[count:])

    def by_crop(self) -> list[Slice]:
        """Returns a slice for each crop of each frame, or this slice if there are no crops."""
        frames = enumerate(self.paths, self.start)
        return [Slice(crop, at, at + 1, [path], self.fps) for at, path in frames for crop in self.run.crops] or [self]


@dataclass
class _Group:
    """Frames of one kind, and how many bytes had come before the first."""

    since_bytes: int
    slices: list[Slice] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)


class Gathering(Generic[T]):
    """The batches that are being filled. A still image waits for its like while `patience_bytes` of others come.

    That bounds memory, since a waiting image holds the buffers of those that were decoded with it.
    A batch has runs of one `kind_of`, and `assemble` makes it from their slices and each frame's index.
    """

    def __init__(
        self,
        size: int,
        kind_of: Callable[[Rendered], Hashable],
        assemble: Callable[[list[Slice], list[int]], T],
        patience_bytes: int = 0,
    ) -> None:
        self._size, self._kind_of, self._assemble, self._patience_bytes = size, kind_of, assemble, patience_bytes
        self._groups: dict[Hashable, _Group] = {}  # The oldest is first.
        self._count = self._nbytes = 0

    def to_the_end(self, full_batches: Iterable[T]) -> Iterator[T]:
        """Adds the short batches that are left at the end. An error comes after the batches of all frames before it."""
        try:
            yield from full_batches
        except Exception:
            yield from map(self._batch, list(self._groups))
            raise
        yield from map(self._batch, list(self._groups))

    def add_all(self, parts: Iterable[Slice]) -> Iterator[T]:
        """Gathers slices of any length."""
        for rest in parts:
            while rest.paths:
                part, rest = rest.split(self.missing(rest.run))
                yield from self.add(part)

    def missing(self, run: Rendered) -> int:
        """Returns how many frames the run's batch still lacks. No slice that is added may have more."""
        group = self._groups.get(self._kind_of(run))
        return self._size - len(group.indices) if group else self._size

    def overdue(self, run: Rendered) -> T | None:
        """Returns a short batch that has to be yielded before this run is added, if there is one."""
        own_kind = self._kind_of(run)
        for kind, group in self._groups.items():
            if kind != own_kind:
                may_wait = run.files and self._nbytes - group.since_bytes < self._patience_bytes
                return None if may_wait else self._batch(kind)
        return None

    def add(self, part: Slice) -> Iterator[T]:
        while batch := self.overdue(part.run):
            yield batch
        if (group := self._groups.get(kind := self._kind_of(part.run))) is None:
            group = self._groups[kind] = _Group(self._nbytes)
        group.slices.append(part)
        group.indices += part.indices or range(self._count, self._count + len(part.paths))
        self._count += len(part.paths)
        self._nbytes += part.run.nbytes * len(part.paths) // len(part.run.positions)
        if len(group.indices) == self._size:
            yield self._batch(kind)

    def _batch(self, kind: Hashable) -> T:
        group = self._groups.pop(kind)
        return self._assemble(group.slices, group.indices)


def shape_of(run: Rendered) -> tuple[int, int]:
    return run.geometry.output_hw


def make_batch(dtype: torch.dtype, card: Card | None, slices: list[Slice], indices: list[int]) -> Batch:
    images = stack([part.images for part in slices], card)
    positions = [position for part in slices for position in part.positions]
    frames = [(part.run, index) for part in slices for index in range(part.start, part.stop)]
    original = functools.cache(Frame)  # A picture's crops share one, so that a pickle holds it once.
    return Batch(
        scaled(images, dtype),
        [path for part in slices for path in part.paths],
        [position.number for position in positions],
        [position.seconds for position in positions],
        [run.geometry for run, _ in frames],
        [original(run.pictures, card, index) for run, index in frames if run.pictures is not None],
        [part.fps for part in slices for _ in part.paths],
        indices,
    )


def one_behind(batches: Iterable[T]) -> Iterator[T]:
    """Yields each batch once the next has been made, so that the work on both overlaps. An error waits for its turn."""
    held: deque[T] = deque()
    try:
        for batch in batches:
            held.append(batch)
            if len(held) > 1:
                yield held.popleft()
    except Exception:
        yield from held
        raise
    yield from held
