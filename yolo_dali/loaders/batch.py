"""A batch of frames of one shape."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch

from yolo_dali.loaders.frame import Frame, pictures_of
from yolo_dali.render.cut_out import clipped, cut_out
from yolo_dali.render.geometry import Geometry
from yolo_dali.runtime import arguments

Boxes = TypeVar("Boxes", torch.Tensor, np.ndarray)
Index = int | Sequence[int] | np.ndarray | torch.Tensor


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
