"""Decodes a run of still images: JPEG on the card where that is exact, and the rest with OpenCV."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import imagesize

from yolo_dali.decode import jpeg
from yolo_dali.decode.capture import read_image
from yolo_dali.decode.events import Decoded, Decoder, Problem, Routed
from yolo_dali.decode.schedule import Task
from yolo_dali.gpu.card import CARD_FAILURES, Card, cause_of
from yolo_dali.gpu.engines import JpegDecoder
from yolo_dali.picture import MAX_PIXELS, NotExact, Picture, PixelFormat

PFM_HEADER = re.compile(rb"P[Ff]\s+(\d+)\s+(\d+)")
MAX_JPEG_FILE_BYTES = 256 * 2**20


class ImageFile(NamedTuple):
    file: int
    path: str


class _Jpeg(NamedTuple):
    image: ImageFile
    data: bytes
    pixels: PixelFormat


def decode_images(images: Sequence[ImageFile], card: Card | str, batch_bytes: int, task: Task) -> None:
    """`card` is the card, or the reason why there is none."""
    if isinstance(card, str):
        for image in images:
            _decode_with_opencv(image, card, task)
        return
    batch: list[_Jpeg] = []
    for image in images:
        try:
            data = _read_if_jpeg(image.path)
            batch.append(_Jpeg(image, data, jpeg.pixel_format(data)))
        except (NotExact, OSError, cv2.error) as refusal:
            _decode_on_card(batch, card, task)
            _decode_with_opencv(image, cause_of(refusal), task)
            batch = []
        if sum(item.pixels.nbytes for item in batch) >= batch_bytes:
            _decode_on_card(batch, card, task)
            batch = []
    _decode_on_card(batch, card, task)


def _read_if_jpeg(path: str) -> bytes:
    with open(path, "rb") as file:
        start = file.read(len(jpeg.SIGNATURE))
        size = file.seek(0, 2)
        file.seek(0)
        return file.read(min(size, MAX_JPEG_FILE_BYTES)) if start == jpeg.SIGNATURE else start


def _decode_on_card(batch: Sequence[_Jpeg], card: Card, task: Task) -> None:
    if not batch:
        return
    decoder: JpegDecoder | str = ""
    try:
        decoder = jpeg.exact_jpeg_decoder(card)
        if isinstance(decoder, str):
            raise NotExact(decoder)
        task.reserve(sum(item.pixels.nbytes for item in batch))
        with card.working():
            pictures = decoder.decode([(item.data, item.pixels) for item in batch])
    except CARD_FAILURES as failure:
        reason = cause_of(failure)
    else:
        routed = (Routed(item.image.file, Decoder("nvjpeg")) for item in batch)
        decoded = (Decoded(item.image.file, picture) for item, picture in zip(batch, pictures, strict=True))
        task.emit(*(event for pair in zip(routed, decoded, strict=True) for event in pair))
        return
    for item in batch:
        if len(batch) > 1 and not isinstance(decoder, str):
            _decode_on_card([item], card, task)  # One bad file fails its whole batch.
        else:
            _decode_with_opencv(item.image, reason, task)


def _decode_with_opencv(image: ImageFile, reason: str, task: Task) -> None:
    try:
        width, height = _claimed_size(image.path)
        if width * height > MAX_PIXELS:
            raise ValueError(f"its header claims {width}x{height} pixels, and the limit is {MAX_PIXELS:,}")
        task.reserve(3 * width * height)
        pixels = read_image(image.path)
        if pixels is None:
            raise ValueError("it is damaged, or not in a format that OpenCV reads")
    except OSError as error:
        task.emit(Problem(image.file, str(error.strerror).lower(), unreadable=True))
    except cv2.error as error:
        task.emit(Problem(image.file, f"OpenCV refuses it ({error.err})", unreadable=True))
    except ValueError as error:
        task.emit(Problem(image.file, str(error), unreadable=True))
    else:
        task.emit(Routed(image.file, Decoder("opencv", reason)), Decoded(image.file, Picture.from_bgr(pixels)))


def _claimed_size(path: str) -> tuple[int, int]:
    """The width and height in the header, or zeros where it cannot be made out."""
    with open(path, "rb") as file:
        if header := PFM_HEADER.match(file.read(64)):
            return int(header[1]), int(header[2])
        file.seek(0)
        with contextlib.suppress(ValueError):
            width, height = imagesize.get(file, exif_rotation=False)
            return max(width, 0), max(height, 0)
    return 0, 0
