"""A batch of frames of one shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from yolo_dali.device.card import Card
from yolo_dali.events import Position, Rendered
from yolo_dali.loaders.frame import Frame
from yolo_dali.pipeline.renderer import stack
from yolo_dali.render.geometry import Geometry


@dataclass(frozen=True, eq=False)
class Batch:
    """`images` is RGB (N, 3, H, W) on the loader's device. Each list has one item per image."""

    images: torch.Tensor
    paths: list[str]
    frame_numbers: list[int]
    timestamps: list[float]
    geometries: list[Geometry]
    originals: list[Frame]

    def __len__(self) -> int:
        return len(self.paths)

    def to_source(self, boxes_xyxy: torch.Tensor, index: int | torch.Tensor) -> torch.Tensor:
        """Maps (K, 4) boxes on `images[index]` to the original picture, clipped, as float32.

        `index` is one image's, or a tensor with an index for each box.
        """
        rows = [[(g.left, g.top) * 2, g.scale_xy * 2, g.source_hw[::-1] * 2] for g in self.geometries]
        pads, scales, sides = torch.tensor(rows, dtype=torch.float32, device=boxes_xyxy.device)[index].unbind(-2)
        return ((boxes_xyxy - pads) / scales).clamp(min=0).minimum(sides)


class Slice(NamedTuple):
    """Some frames of a run."""

    run: Rendered
    start: int
    stop: int
    paths: list[str]

    @property
    def positions(self) -> Sequence[Position]:
        return self.run.positions[self.start : self.stop]

    @property
    def images(self) -> torch.Tensor:
        images = self.run.images
        assert images is not None
        return images if self.stop - self.start == len(self.run.positions) else images[self.start : self.stop]


def assemble(slices: Sequence[Slice], card: Card | None, dtype: torch.dtype) -> Batch:
    images = stack([part.images for part in slices], card)
    positions = [position for part in slices for position in part.positions]
    frames = [(run, index) for run, start, stop, _ in slices for index in range(start, stop)]
    return Batch(
        images if dtype == torch.uint8 else images.to(dtype).div_(255),
        [path for part in slices for path in part.paths],
        [position.number for position in positions],
        [position.seconds for position in positions],
        [run.geometry for run, _ in frames],
        [Frame(run.pictures, card, index) for run, index in frames if run.pictures is not None],
    )
