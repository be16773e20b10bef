"""Reads a still image with OpenCV: the reference itself, and so the fallback."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from typing import BinaryIO

import av
import cv2
import imagesize

from yolo_dali.events import Decoded, Problem
from yolo_dali.memory import AsFile, InMemory, Source
from yolo_dali.render.pictures import Pictures, over_the_limit
from yolo_dali.video.capture import open_with_pyav, read_image
from yolo_dali.video.spare import SpareFrames

WITHOUT_WAITING = os.O_RDONLY | os.O_NONBLOCK  # Opening a pipe waits for a writer, and nothing interrupts that.
PFM_HEADER = re.compile(rb"P[Ff]\s+(\d+)\s+(\d+)")


def read_image_file(file: int, source: Source, spare: SpareFrames | None) -> Decoded | Problem:
    if isinstance(source, InMemory):
        if source.problem:
            return Problem(file, source.problem, unreadable=True)
        if not isinstance(source.content, bytes):
            return Decoded(file, Pictures.from_bgr(source.content.copy()))
    try:
        opened = AsFile(source)
        width, height = _claimed_size(opened.path)
        if refusal := over_the_limit((height, width)):
            raise ValueError(refusal)
        pixels = read_image(opened.path)
        if pixels is None:
            raise ValueError("it is damaged, or not in a format that OpenCV reads")
    except OSError as error:
        return Problem(file, str(error.strerror).lower(), unreadable=True)
    except cv2.error as error:
        return Problem(file, f"OpenCV refuses it ({error.err})", unreadable=True)
    except ValueError as error:
        return Problem(file, str(error), unreadable=True)
    return Decoded(file, Pictures.from_bgr(spare.copy(pixels) if spare else pixels))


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
