"""Reads a still image with OpenCV: the reference itself, and so the fallback."""

from __future__ import annotations

import mmap
import os
import stat

import cv2

from yolo_dali.decoders.events import Decoded, Event, Problem
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.arguments import MAX_PIXELS
from yolo_dali.sources.memory import AsFile, InMemory, Source
from yolo_dali.video.capture import read_image

WITHOUT_WAITING = os.O_RDONLY | os.O_NONBLOCK  # Opening a pipe waits for a writer, and nothing interrupts that.
TOO_LARGE = f"its header claims more than OpenCV's limit of {MAX_PIXELS:,} pixels, or {2**20:,} on a side"
JPEG_START, JPEG_SCAN, JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"


def read_image_file(file: int, source: Source, spare: SpareFrames | None) -> list[Event]:
    """Ends with the picture, or with why there is none."""
    if isinstance(source, InMemory):
        if source.problem:
            return [Problem(file, source.problem, unreadable=True)]
        if not isinstance(source.content, bytes):
            return [Decoded(file, Pictures.from_bgr(source.content.copy()))]
    try:
        opened = AsFile(source)
        problems = [Problem(file, "cut off: the end of the picture is missing")] * is_cut_off_jpeg(opened.path)
        pixels = read_image(opened.path)
        if pixels is None:
            raise ValueError("it is damaged, or not in a format that OpenCV reads")
        if pixels.size > 3 * MAX_PIXELS:  # OpenCV's own limit can be raised.
            raise ValueError(TOO_LARGE)
    except OSError as error:
        cause = str(error.strerror).lower()
    except cv2.error as error:
        cause = TOO_LARGE if "CV_IO_MAX_IMAGE" in error.err else f"OpenCV refuses it ({error.err})"
    except ValueError as error:
        cause = str(error)
    else:
        return [*problems, Decoded(file, Pictures.from_bgr(spare.copy(pixels) if spare else pixels))]
    return [Problem(file, cause, unreadable=True)]


def is_cut_off_jpeg(path: str) -> bool:
    """libjpeg fills the rest of such a picture in."""
    with open(path, "rb", opener=lambda name, _: os.open(name, WITHOUT_WAITING)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("it is not a regular file")
        if file.read(2) != JPEG_START:
            return False
        while len(header := file.read(4)) == 4 and header[0] == 0xFF and not header.startswith(JPEG_SCAN):
            file.seek(-3 if header[1] == 0xFF else max(int.from_bytes(header[2:]) - 2, 0), os.SEEK_CUR)
        if len(header) < 4:
            return False
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.rfind(JPEG_END, file.tell()) < 0
