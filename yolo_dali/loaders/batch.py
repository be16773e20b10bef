"""A batch of frames of one shape."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from yolo_dali.geometry import Geometry
from yolo_dali.pipeline.frame import Frame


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

    def to_source(self, index: int, boxes_xyxy: torch.Tensor) -> torch.Tensor:
        """Maps (..., 4) boxes on `images[index]` to its original picture, clipped, as float32."""
        geometry = self.geometries[index]
        boxes = boxes_xyxy.to(torch.float32, copy=True)
        pads, sides = (geometry.left, geometry.top), geometry.source_hw[::-1]
        for axis, (pad, scale, side) in enumerate(zip(pads, geometry.scale_xy, sides, strict=True)):
            boxes[..., axis::2].sub_(pad).div_(scale).clamp_(0, side)
        return boxes
