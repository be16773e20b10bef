"""Decodes parsed JPEG files on the card, once its engine has been shown to be exact."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from yolo_dali.device.card import CARD_FAILURES, Card, cause_of
from yolo_dali.device.engines import JpegDecoder
from yolo_dali.image.jpeg import IRREGULAR, Jpeg, parse
from yolo_dali.image.scan_check import are_sound
from yolo_dali.once import once
from yolo_dali.render.draw import draws_the_same
from yolo_dali.render.pictures import NotExact, Picture


class JpegEngine(NamedTuple):
    card: Card
    decoder: JpegDecoder

    def decode(self, files: Sequence[Jpeg]) -> list[Picture | str]:
        """Returns each file's picture, or the reason why it needs OpenCV."""
        try:
            with self.card.working():
                verdicts = are_sound(self.card, [file.scan for file in files])
                sound = [(file.scan.file, file.pixels) for file in itertools.compress(files, verdicts)]
                pictures = iter(self.decoder.decode(sound) if sound else ())
            return [next(pictures) if is_sound else IRREGULAR for is_sound in verdicts]
        except CARD_FAILURES as failure:
            if len(files) == 1:
                return [cause_of(failure)]
        return [outcome for file in files for outcome in self.decode([file])]  # One file fails a batch.


@once
def exact_jpeg_engine(card: Card) -> JpegEngine | str:
    """The card's JPEG engine if it matches OpenCV on trial pictures, or else the reason why not."""
    noise = np.random.default_rng(0).integers(0, 256, (67, 83, 3), dtype=np.uint8)
    factors = (0x111111, 0x211111, 0x221111)
    files = [cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1] for factor in factors]
    files.append(cv2.imencode(".jpg", noise[..., 0])[1])
    with card.working():
        try:
            decoder = card.jpeg_decoder()
            pictures = decoder.decode([(file.tobytes(), parse(file.tobytes()).pixels) for file in files])
        except NotExact as refusal:
            return str(refusal)
        for file, picture in zip(files, pictures, strict=True):
            expected = cv2.imdecode(file, cv2.IMREAD_COLOR)
            if expected is None or not draws_the_same(card, picture.planes, picture.format, expected):
                return "the card's JPEG engine does not give the same pixels as this OpenCV"
    return JpegEngine(card, decoder)
