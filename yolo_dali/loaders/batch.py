"""A batch of frames of one shape, and how the frames of runs are gathered into such batches."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch

from yolo_dali.decoders.events import Rendered
from yolo_dali.device.card import Card
from yolo_dali.loaders.frame import Frame, pictures_of
from yolo_dali.render.cut_out import clipped, cut_out
from yolo_dali.render.geometry import Geometry
from yolo_dali.render.renderer import stack
from yolo_dali.runtime import arguments
from yolo_dali.video.sampling import Position

Boxes = TypeVar("Boxes", torch.Tensor, np.ndarray)
Index = int | Sequence[int] | np.ndarray | torch.Tensor
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Batch:
    """Frames of one shape, from a loader's `batches()`. Each list has one item for each image.

    A pickled batch holds its pixels, and loads on the CPU.

    Attributes:
        images: The letterboxes, RGB (N, 3, H, W) on the loader's device.
        paths: The file's path, or the camera's name.
        frame_numbers: The frame's number in its source, from 0. A camera's numbers go on across outages.
        timestamps: Seconds into the video. For a camera it is the arrival, in seconds since 1970, and never steps back.
        geometries: Where the picture lies in its letterbox: `source_hw`, `resized_hw`, `output_hw`, `scale_xy`, the
            `left` and `top` padding, and a crop's `origin_xy`.
        originals: The full-size picture, as a `Frame`. The list is empty with `originals=False`.
        fps: The source's frame rate, or 0 for a still image.
        indices: The image's place in an ordered pass over files.
    """

    images: torch.Tensor
    paths: list[str]
    frame_numbers: list[int]
    timestamps: list[float]
    geometries: list[Geometry]
    originals: list[Frame]
    fps: list[float] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.paths)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the images on the host. torch would lend them from the GPU of a worker that may end first."""
        return Batch, tuple((vars(self) | {"images": self.images.cpu()}).values())

    def __copy__(self) -> Self:
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(**copy.deepcopy(vars(self), memo))

    def to_source(self, boxes_xyxy: Boxes, index: Index) -> Boxes:
        """Maps boxes on `images[index]` to the original picture, as YOLOv5's `scale_boxes` does, in a copy.

        `index` is one image's index in the batch, or has one for each box. Columns after the fourth are kept. The
        result is at least float32.
        """
        if isinstance(boxes_xyxy, np.ndarray):
            return self.to_source(torch.from_numpy(boxes_xyxy.copy()), index).numpy()
        if not boxes_xyxy.ndim or boxes_xyxy.shape[-1] < 4:
            raise ValueError(f"boxes_xyxy must have the shape (K, 4) or more columns, got {tuple(boxes_xyxy.shape)}")
        rows = boxes_xyxy.to(torch.promote_types(boxes_xyxy.dtype, torch.float32), copy=True)
        kinds: dict[Geometry, int] = {}
        kind_of_image = torch.tensor([kinds.setdefault(geometry, len(kinds)) for geometry in self.geometries])
        kind_of_box = kind_of_image[index.cpu() if isinstance(index, torch.Tensor) else index]
        for geometry, kind in kinds.items():
            if (is_own := kind_of_box == kind).all():
                _unbox(rows, geometry)
            elif is_own.any():
                rows = torch.where(is_own[..., None].to(rows.device), _unbox(rows.clone(), geometry), rows)
        return rows

    def cut_out(
        self,
        boxes_xyxy: torch.Tensor | np.ndarray | Sequence[Sequence[float]],
        index: Index,
        size_hw: int | Sequence[int],
    ) -> torch.Tensor:
        """Cuts K boxes out of the originals, for a second model. Returns uint8 RGB (K, 3, H, W) on the device.

        The boxes lie on the originals, as those from `to_source` do. Columns after the fourth are passed over.
        `index` is one image's index in the batch, or has one for each box. `size_hw` is (H, W), or one number for both.
        Each result has the pixels of `cv2.resize(original[int(y1):int(y2), int(x1):int(x2)], (W, H))`, but as RGB with
        the channels first. A box is clipped to the picture, and raises `ValueError` if it is then empty.
        """
        size_hw = arguments.size_hw("size_hw", size_hw)
        if not self.originals:
            raise ValueError("cut_out needs the originals, and this batch was made with originals=False")
        images, corners = clipped(boxes_xyxy, index, [frame.shape[:2] for frame in self.originals])
        if not len(images):
            return torch.empty((0, 3, *size_hw), dtype=torch.uint8, device=self.images.device)
        used, places = np.unique(images, return_inverse=True)
        card, pictures = pictures_of([self.originals[image] for image in used])
        return cut_out(card, pictures, np.column_stack([places.astype(np.int32), corners]), size_hw)


def scaled(images: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Scales images to 0..1 by a division, as detect.py does. Multiplying by 1/255 would round in another way."""
    return images if dtype == torch.uint8 else images.to(dtype).div_(255)


def _unbox(rows: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Maps boxes to the original in place. Like YOLOv5, it works the scale out anew, with fractional padding."""
    sides = list(zip(geometry.output_hw, geometry.source_hw, strict=True))[::-1]
    scale = min(padded / side for padded, side in sides)
    for axis, (padded, side) in enumerate(sides):
        # The divisor is a Python number, since a GPU rounds a division by a tensor in another way.
        rows[..., axis:4:2].sub_((padded - side * scale) / 2).div_(scale).clamp_(0, side)
        if origin := geometry.origin_xy[axis]:
            rows[..., axis:4:2] += origin
    return rows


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
