"""Cuts the caller's boxes out of pictures, and resizes them as `cv2.resize` does: with cut_out.cu, or with OpenCV."""

import math
import reprlib
import struct
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch

from yolo_dali.device import kernel
from yolo_dali.device.card import Card
from yolo_dali.render.draw import DrawJob
from yolo_dali.render.geometry import unchanged
from yolo_dali.render.pictures import Pictures
from yolo_dali.render.placement import upload
from yolo_dali.runtime.errors import NotExact

ARGUMENT = struct.Struct("3P 4i")
MAX_GRID_ROWS = 65535


def clipped(boxes_xyxy: Any, index: Any, sizes_hw: Sequence[tuple[int, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each box's image, and its clipped corners in whole pixels. Fractions are dropped, as by `int`."""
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


def cut_out(
    card: Card | None, pictures: Sequence[Pictures], boxes: np.ndarray, size_hw: tuple[int, int]
) -> torch.Tensor:
    """Returns the resized boxes as RGB (K, 3, H, W), on the current stream. Each run must have one picture.

    `boxes` is int32 (K, 5): the picture's index, then x1, y1, x2, y2, which enclose some of it and nothing else.
    """
    if card is None:
        return _with_opencv(pictures, boxes, size_hw)
    try:
        pictures = upload(card, pictures) if any(picture.on_host for picture in pictures) else pictures
    except NotExact:
        if not all(picture.on_host for picture in pictures):
            raise
        return _with_opencv(pictures, boxes, size_hw).to(card.device)
    for picture in pictures:
        card.lend(picture.planes)

    jobs = b"".join(DrawJob(p.planes.data_ptr(), 0, p.format, unchanged(p.format.shown_hw)).pack() for p in pictures)
    tables = card.upload(torch.frombuffer(bytearray(jobs + boxes.tobytes()), dtype=torch.uint8))
    output, rows = card.empty(len(boxes), 3, *size_hw), min(len(boxes), MAX_GRID_ROWS)
    addresses = tables.data_ptr(), tables.data_ptr() + len(jobs), output.data_ptr()
    argument, layers = ARGUMENT.pack(*addresses, len(boxes), rows, *size_hw), math.ceil(len(boxes) / rows)
    card.launch([kernel.Launch(kernel.CUT_OUT, "cut_out", argument, math.prod(size_hw), rows, layers)])
    return output


def _with_opencv(pictures: Sequence[Pictures], boxes: np.ndarray, size_hw: tuple[int, int]) -> torch.Tensor:
    output = np.empty((len(boxes), 3, *size_hw), np.uint8)
    for planes, (index, x1, y1, x2, y2) in zip(output, boxes.tolist(), strict=True):
        cv2.split(cv2.resize(pictures[index].arrays[0][y1:y2, x1:x2], size_hw[::-1]), list(planes[::-1]))
    return torch.from_numpy(output)
