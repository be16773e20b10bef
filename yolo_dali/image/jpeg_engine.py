"""Decodes JPEG files on the card, once its engine has been shown to be exact."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np

from yolo_dali.device.card import Card
from yolo_dali.device.nvjpeg import Order
from yolo_dali.errors import NotExact
from yolo_dali.image.jpeg import IRREGULAR, Jpeg, parse
from yolo_dali.image.scan_check import are_sound
from yolo_dali.render.draw import draws_the_same
from yolo_dali.render.pictures import Pictures


class JpegEngine:
    """Get it with `card.keep`. Making one raises `NotExact` unless it matches OpenCV on trial pictures."""

    def __init__(self, card: Card) -> None:
        self._card, self._decoder = card, card.jpeg_decoder()
        noise = np.random.default_rng(0).integers(0, 256, (67, 83, 3), dtype=np.uint8)
        factors = (0x111111, 0x211111, 0x221111)
        files = [cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1] for factor in factors]
        files.append(cv2.imencode(".jpg", noise[..., 0])[1])
        for file, picture in zip(files, self._planes([parse(file.tobytes()) for file in files]), strict=True):
            expected = cv2.imdecode(file, cv2.IMREAD_COLOR)
            if expected is None or not draws_the_same(card, picture.planes, picture.format, expected):
                self.release()
                raise NotExact("the card's JPEG engine does not give the same pixels as this OpenCV")

    def decode(self, files: Sequence[Jpeg]) -> list[Pictures]:
        """The pictures lie back to back. One bad file fails them all."""
        with self._card.working():
            if not all(are_sound(self._card, [file.scan for file in files])):
                raise NotExact(IRREGULAR)
            return self._planes(files)

    def release(self) -> None:
        self._decoder.release()

    def _planes(self, files: Sequence[Jpeg]) -> list[Pictures]:
        sizes = [file.pixels.nbytes for file in files]
        parts = list(zip(files, self._card.empty(1, sum(sizes)).split(sizes, dim=1), strict=True))
        self._decoder.decode(
            [Order(file.scan.file, part.data_ptr(), file.pixels.plane_sizes_hw) for file, part in parts]
        )
        return [Pictures(file.pixels, part) for file, part in parts]
