"""A batch of frames of one shape."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from yolo_dali.loaders.frame import Frame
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
