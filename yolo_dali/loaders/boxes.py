"""Checks the boxes that a caller wants cut out, and clips them to their pictures."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def clipped(boxes_xyxy: Any, index: Any, sizes_hw: Sequence[tuple[int, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """Each box's image, and its corners in whole pixels. Fractions are dropped, as `int` drops them."""
    given = _numbers("boxes_xyxy", boxes_xyxy)
    given = given.reshape(0, 4) if given.shape == (0,) else given
    if given.ndim != 2 or given.shape[1] < 4:
        raise ValueError(f"boxes_xyxy must have the shape (K, 4) or more columns, got {given.shape}")
    images = _images(index, len(given), len(sizes_hw))
    limits_xy = np.array(sizes_hw).reshape(-1, 2)[images, ::-1]
    corners = np.floor(given[:, :4].clip(0, np.tile(limits_xy, 2)))
    if not (has_pixels := (corners[:, :2] < corners[:, 2:]).all(1)).all():
        row = int(has_pixels.argmin())
        raise ValueError(
            f"box {row}, {given[row, :4].tolist()}, is empty in a picture that is {limits_xy[row, 0]} wide and "
            f"{limits_xy[row, 1]} high; a box is (x1, y1, x2, y2) on the original, and must hold a whole pixel"
        )
    return images, corners.astype(np.int32)


def _images(index: Any, boxes: int, images: int) -> np.ndarray:
    given = _numbers("index", index)
    if given.shape not in ((), (boxes,)):
        raise ValueError(f"index must be one number, or one for each of the {boxes} boxes; got the shape {given.shape}")
    if (is_unknown := ~np.isin(given, range(-images, images))).any():
        raise IndexError(f"index {given[is_unknown][0]:g} names none of the batch's {images} images")
    return np.broadcast_to(given.astype(np.int32) % images, boxes)


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu().double() if isinstance(value, torch.Tensor) else value, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a tensor, an array or a list of numbers, got {reprlib.repr(value)}") from None
