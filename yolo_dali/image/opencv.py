"""Decodes a run of still images: JPEG on the card where that is exact, and the rest with OpenCV."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import av
import cv2
import imagesize

from yolo_dali.device.card import CARD_FAILURES, Card, cause_of
from yolo_dali.events import Decoded, Decoder, Event, Problem, Routed
from yolo_dali.image import jpeg
from yolo_dali.image.jpeg_engine import JpegEngine, exact_jpeg_engine
from yolo_dali.pipeline.ordered import Task
from yolo_dali.render.pictures import Picture, over_the_limit
from yolo_dali.sources import suffix_of
from yolo_dali.video.capture import open_with_pyav, read_image

PFM_HEADER = re.compile(rb"P[Ff]\s+(\d+)\s+(\d+)")
MAX_JPEG_FILE_BYTES = 128 * 2**20
WITHOUT_WAITING = os.O_RDONLY | os.O_NONBLOCK  # Opening a pipe waits for a writer, and nothing interrupts that.
ON_THE_ENGINE = Decoder("nvjpeg")


class ImageFile(NamedTuple):
    file: int
    path: str


class ForEngine(NamedTuple):
    file: jpeg.Jpeg
    engine: JpegEngine


def examine(path: str, card: Card | str) -> ForEngine | str:
    """The file parsed for the JPEG engine, or the reason why it needs OpenCV."""
    if isinstance(card, str):
        return card
    try:
        parsed = jpeg.parse(_read_if_jpeg(path))
        engine = exact_jpeg_engine(card)
    except (*CARD_FAILURES, OSError, cv2.error) as refusal:
        return cause_of(refusal)
    return engine if isinstance(engine, str) else ForEngine(parsed, engine)


def decode_images(
    images: Sequence[ImageFile], first: ForEngine | str, card: Card | str, batch_bytes: int, task: Task
) -> None:
    """`first` is what `examine` made of the first image. `card` is the card, or the reason why there is none."""
    batch: dict[ImageFile, jpeg.Jpeg] = {}
    nbytes = 0
    for image in images:
        examined = first if image is images[0] else examine(image.path, card)
        if not isinstance(examined, str):
            batch[image], engine = examined
            nbytes += examined.file.nbytes
        if batch and (isinstance(examined, str) or nbytes >= batch_bytes or image is images[-1]):
            _decode_batch(batch, engine, task)
            batch, nbytes = {}, 0
        if isinstance(examined, str):
            _decode_with_opencv(image, examined, task)


def _read_if_jpeg(path: str) -> bytes:
    """Each system call hands the interpreter lock over, so this makes few."""
    descriptor = os.open(path, WITHOUT_WAITING)
    try:
        size = min(os.fstat(descriptor).st_size, MAX_JPEG_FILE_BYTES)
        may_be_jpeg = suffix_of(path) == "jpg" or os.pread(descriptor, len(jpeg.SIGNATURE), 0) == jpeg.SIGNATURE
        return os.read(descriptor, size) if may_be_jpeg else b""
    finally:
        os.close(descriptor)


def _decode_batch(batch: dict[ImageFile, jpeg.Jpeg], engine: JpegEngine, task: Task) -> None:
    task.crew.cores.huddle()
    task.reserve(sum(file.pixels.nbytes for file in batch.values()))
    events: list[Event] = []
    for image, outcome in zip(batch, engine.decode(list(batch.values())), strict=True):
        if isinstance(outcome, Picture):
            events += [Routed(image.file, ON_THE_ENGINE), Decoded(image.file, outcome)]
        else:
            task.emit(*events)
            events.clear()
            _decode_with_opencv(image, outcome, task)
    task.emit(*events)


def _decode_with_opencv(image: ImageFile, reason: str, task: Task) -> None:
    task.crew.cores.spread()
    try:
        width, height = _claimed_size(image.path)
        if refusal := over_the_limit((height, width)):
            raise ValueError(refusal)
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
    with open(path, "rb", opener=lambda name, _: os.open(name, WITHOUT_WAITING)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("it is not a regular file")
        width, height = _size_in_header(file)
        # imagesize misreads rare headers, such as OS/2's, so its word alone refuses nothing.
        return (over_the_limit((height, width)) and _size_by_decoding(file)) or (width, height)


def _size_in_header(file: BinaryIO) -> tuple[int, int]:
    if header := PFM_HEADER.match(file.read(64)):
        return int(header[1]), int(header[2])
    file.seek(0)
    with contextlib.suppress(ValueError):
        width, height = imagesize.get(file, exif_rotation=False)
        return max(width, 0), max(height, 0)
    return 0, 0


def _size_by_decoding(file: BinaryIO) -> tuple[int, int] | None:
    """FFmpeg has our limit too, and stops at the header of a picture that is past it."""
    unnamed = f"/dev/fd/{file.fileno()}"  # FFmpeg would believe a suffix.
    with contextlib.suppress(av.FFmpegError, IndexError), open_with_pyav(unnamed) as container:
        picture = container.streams.video[0].codec_context
        if picture and picture.width:
            return picture.width, picture.height
    return None
