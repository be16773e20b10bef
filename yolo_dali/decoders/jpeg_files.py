"""Reads a batch of JPEG files for the GPU, through the core's jpeg.c."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import cv2
import numpy as np

from yolo_dali.render.pictures import Layout, Orientation, PixelFormat
from yolo_dali.runtime import core

NOT_JPEG = "the card decodes no still image but JPEG"
DAMAGE = (
    "the JPEG's headers are damaged or irregular",
    "the JPEG is cut off or damaged",
    "the JPEG has a marker out of place",
)
# These are in the order of `JpegRefusal` in jpeg.h.
REFUSALS = (
    "",
    "the file cannot be read",
    NOT_JPEG,
    "the JPEG is over 128 MiB, or has too many pixels",
    "the JPEG is progressive",
    "the JPEG is lossless, arithmetic-coded or not 8-bit",
    "the JPEG is not grey, or YCbCr in 4:4:4, 4:2:2, 4:4:0 or 4:2:0",
    "the JPEG stores its components in separate scans",
    "the JPEG leaves out a table",
    *DAMAGE,
    "the MJPEG is not 4:2:2 or 4:2:0",
    "the width or height is odd",
    "the MJPEG is made of fields",
    "the MJPEG has EXIF, or a comment or a marker on which FFmpeg acts",
)
REPORT_FIELDS = 6
A_PATH, ALL_SAMPLES = -1, 2**62
PLAN_BYTES = 2**14  # With room to spare.
MARKER_FILE = cv2.imencode(".jpg", Orientation.marker())[1]

_read = core.function(
    "jpeg_read", None, c_void_p, c_void_p, c_int, c_bool, c_void_p, c_size_t, c_int64, c_void_p, c_void_p, waits=True
)
_place = core.function("jpeg_place", None, c_void_p, c_void_p, c_void_p)


class Totals(ctypes.Structure):
    """Mirrors the `Batch` of jpeg.c."""

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            "files", "plans", "plans_at", "used_bytes", "needed_bytes",
            "walks", "groups", "blocks", "samples", "most_stretches", "most_blocks",
        )
    )  # fmt: skip


class Staged(NamedTuple):
    """A batch, ready to upload. `files` has the format of each file with a plan, and the reason for a refusal."""

    buffer: np.ndarray
    totals: Totals
    files: list[tuple[PixelFormat | None, str]]


def read(
    files: Sequence[str | bytes], allocate: Callable[[int], np.ndarray], capacity: int, enough_samples: int
) -> Staged:
    """Reads the first of these paths or contents, and more until there are enough samples or `capacity` is full."""
    texts, totals = (c_char_p * len(files))(*map(os.fsencode, files)), Totals(needed_bytes=capacity)
    sizes = np.array([A_PATH if isinstance(file, str) else len(file) for file in files], np.int64)
    reports = np.empty((len(files), REPORT_FIELDS), np.int32)
    while not totals.files:
        buffer = allocate(totals.needed_bytes)
        _read(
            texts, sizes.ctypes.data, len(files), False, buffer.ctypes.data, buffer.size, max(enough_samples, 1),
            reports.ctypes.data, ctypes.byref(totals),
        )  # fmt: skip
    return Staged(buffer, totals, [_outcome(buffer, *report) for report in reports[: totals.files].tolist()])


def read_frames(
    frames: Sequence[bytes], offsets: Sequence[int], allocate: Callable[[int], np.ndarray]
) -> tuple[np.ndarray, Totals, list[int]]:
    """Reads MJPEG frames whose planes are to lie at `offsets`. The returned list has an index in REFUSALS for each."""
    count, totals, sizes = len(frames), Totals(), array("q", map(len, frames))
    texts, reports = (c_char_p * count)(*frames), (c_int * (count * REPORT_FIELDS))()
    capacity = sum(sizes) * 9 // 8 + count * PLAN_BYTES  # Only very short restart intervals need more.
    while totals.files < count:
        buffer, capacity = allocate(capacity), 2 * capacity
        address = buffer.ctypes.data
        _read(
            texts, sizes.buffer_info()[0], count, True, address, buffer.size, ALL_SAMPLES, reports, ctypes.byref(totals)
        )
    refusals = reports[::REPORT_FIELDS]
    taken = array("q", [offset for offset, refusal in zip(offsets, refusals, strict=True) if not refusal])
    _place(address, ctypes.byref(totals), taken.buffer_info()[0])
    return buffer, totals, refusals


def _outcome(
    buffer: np.ndarray, refusal: int, layout: int, height: int, width: int, exif_at: int, exif_size: int
) -> tuple[PixelFormat | None, str]:
    if refusal:
        return None, REFUSALS[refusal]
    orientation = _orientation(buffer[exif_at : exif_at + exif_size]) if exif_size else Orientation.UPRIGHT
    pixels = _format(layout, height, width, orientation or Orientation.UPRIGHT)
    return pixels, "OpenCV refuses the JPEG's EXIF" if orientation is None else ""


@functools.lru_cache(maxsize=4096)
def _format(layout: int, height: int, width: int, orientation: Orientation) -> PixelFormat:
    return PixelFormat(Layout(layout), (height, width), orientation)


def _orientation(segments: np.ndarray) -> Orientation | None:
    """OpenCV has its own ways with odd or broken EXIF, so it is given the same EXIF on a tiny picture."""
    file = np.concatenate([MARKER_FILE[:2], segments, MARKER_FILE[2:]])
    with contextlib.suppress(cv2.error):
        if (shown := cv2.imdecode(file, cv2.IMREAD_COLOR)) is not None:
            return Orientation.of_marker(shown)
    return None
