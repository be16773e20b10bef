"""YOLOv5's way of reading a file, which `check` and `bench` measure us against.

It shares no arithmetic with the loaders on purpose.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import cv2
import numpy as np

from yolo_dali.render.pictures import Pixels
from yolo_dali.sources import kind_of
from yolo_dali.video.capture import open_capture, read_image


def frames(path: str, stride: int = 1) -> Iterator[Pixels]:
    if kind_of(path) == "image":
        images: Iterator[Pixels | None] = iter([read_image(path)])
    else:
        capture = open_capture(path)
        grabs = itertools.islice(iter(capture.grab, False), 0, None, stride)
        images = (capture.retrieve()[1] for _ in grabs)
    for image in images:
        if image is None:
            return
        yield image


def model_input(image: Pixels, img_size: int = 640, auto: bool = True) -> Pixels:
    stride = 32 if auto else img_size
    scale = img_size / max(image.shape[:2])
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    rows, columns = (img_size - height) % stride, (img_size - width) % stride
    borders = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
    padded = cv2.copyMakeBorder(cv2.resize(image, (width, height)), *borders, cv2.BORDER_CONSTANT, value=[114] * 3)
    return np.ascontiguousarray(padded[..., ::-1].transpose(2, 0, 1))
