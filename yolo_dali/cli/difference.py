"""Counts, describes and draws the bytes in which two pictures differ."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from yolo_dali.render.pictures import Pixels


def differing_bytes(actual: Pixels, expected: Pixels) -> int:
    if actual.shape != expected.shape:
        return max(actual.size, expected.size)
    return int(np.count_nonzero(actual != expected))


def describe(actual: Pixels, expected: Pixels) -> str:
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, and should be {expected.shape}"
    gap = np.abs(actual.astype(int) - expected)
    first = tuple(np.argwhere(gap)[0].tolist())
    return (
        f"{np.count_nonzero(gap)} of {gap.size} bytes differ, by up to {gap.max()}; "
        f"the first is at {first}: {actual[first]}, and should be {expected[first]}"
    )


def as_bgr(image: Pixels) -> Pixels:
    """Converts an RGB CHW picture to BGR HWC, and leaves one that is HWC as it is."""
    return image if image.shape[-1] == 3 else np.ascontiguousarray(image[::-1].transpose(1, 2, 0))


def write_picture(path: Path, actual: Pixels, expected: Pixels) -> Path:
    """Draws the actual picture, the expected one, and their differing pixels in white, side by side."""
    pair = as_bgr(actual), as_bgr(expected)
    height, width = np.maximum(pair[0].shape[:2], pair[1].shape[:2])
    left, middle = (np.pad(p, ((0, height - p.shape[0]), (0, width - p.shape[1]), (0, 0))) for p in pair)
    mask = np.where((left != middle).any(axis=2, keepdims=True), 255, np.zeros_like(left))
    return write_png(path, np.hstack([left, middle, mask]))


def write_png(path: Path, image: Pixels) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())
    return path
