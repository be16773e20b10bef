"""Decides which JPEG files the hardware engine decodes exactly as libjpeg does."""

from __future__ import annotations

import functools
import os
import struct
from collections import defaultdict
from typing import NamedTuple

import cv2
import numpy as np

from yolo_dali.errors import NotExact
from yolo_dali.image.scan_check import Scan
from yolo_dali.render.pictures import Layout, Orientation, PixelFormat

SIGNATURE = b"\xff\xd8\xff"
BASELINE, HUFFMAN_TABLES, SCAN = 0xC0, 0xC4, 0xDA
QUANTISATION_TABLES, RESTART_INTERVAL, EXIF, ADOBE = 0xDB, 0xDD, 0xE1, 0xEE
REQUIRED = {BASELINE, HUFFMAN_TABLES, QUANTISATION_TABLES, SCAN}
OPTIONAL = {RESTART_INTERVAL, *range(0xE0, 0xF0), 0xFE}  # Application data and comments.
MIN_SIDE = 8  # libjpeg upsamples very narrow pictures in another way.
MAX_SIDE = 16384
LAYOUTS = {
    b"\x11": Layout.JPEG_GREY,
    b"\x11\x11\x11": Layout.JPEG_444,
    b"\x21\x11\x11": Layout.JPEG_422,
    b"\x22\x11\x11": Layout.JPEG_420,
}
MAX_FILE_BYTES = 128 * 2**20
WITHOUT_WAITING = os.O_RDONLY | os.O_NONBLOCK  # Opening a pipe waits for a writer, and nothing interrupts that.
IRREGULAR = "the JPEG data is cut off, damaged or irregular"


class Jpeg(NamedTuple):
    pixels: PixelFormat
    scan: Scan

    @property
    def nbytes(self) -> int:
        """What decoding it takes on the card."""
        return self.pixels.nbytes + len(self.scan.file)


class _Segment(NamedTuple):
    offset: int
    payload: bytes


def read(path: str) -> Jpeg:
    """Raises `NotExact` for all that is OpenCV's to read, or to find fault with."""
    try:
        descriptor = os.open(path, WITHOUT_WAITING)
        try:
            size = min(os.fstat(descriptor).st_size, MAX_FILE_BYTES)
            may_be_jpeg = path.endswith(".jpg") or os.pread(descriptor, len(SIGNATURE), 0) == SIGNATURE
            return parse(os.read(descriptor, size) if may_be_jpeg else b"")
        finally:
            os.close(descriptor)
    except (OSError, cv2.error) as error:
        raise NotExact(str(error).strip().partition("\n")[0]) from None


def parse(file: bytes) -> Jpeg:
    """Raises `NotExact` for any file but a plain baseline JPEG."""
    if not file.startswith(SIGNATURE):
        raise NotExact("the card decodes no still image but JPEG")
    segments = _segments(file)
    if segments.keys() - OPTIONAL != REQUIRED:
        raise NotExact("the JPEG is progressive, or otherwise not plain baseline")
    frame = segments[BASELINE][0].payload
    if len(segments[BASELINE]) > 1 or len(frame) < 9 or len(frame) != 6 + 3 * frame[5]:
        raise NotExact(IRREGULAR)
    bits, height, width = struct.unpack_from(">BHH", frame)
    layout = LAYOUTS.get(frame[7::3])
    stored_as_rgb = frame[6::3] == b"RGB" or any(adobe.payload[11:12] != b"\1" for adobe in segments[ADOBE])
    if bits != 8 or layout is None or (stored_as_rgb and layout is not Layout.JPEG_GREY):
        raise NotExact("the JPEG is not grey, or YCbCr in 4:4:4, 4:2:2 or 4:2:0")
    if not MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise NotExact(f"the JPEG engine takes sides from {MIN_SIDE} to {MAX_SIDE} pixels")
    scan = _scan(file, segments, (height, width))
    return Jpeg(PixelFormat(layout, (height, width), _orientation(segments[EXIF])), scan)


def _segments(file: bytes) -> dict[int, list[_Segment]]:
    """The headers by marker, up to that of the scan."""
    segments = defaultdict(list)
    at, marker = 2, 0
    while marker != SCAN:
        if at + 4 > len(file):
            raise NotExact(IRREGULAR)
        lead, marker, length = struct.unpack_from(">BBH", file, at)
        if lead != 0xFF or length < 2 or at + 2 + length > len(file):
            raise NotExact(IRREGULAR)
        start, at = at + 4, at + 2 + length
        segments[marker].append(_Segment(start, file[start:at]))
    return segments


def _scan(file: bytes, segments: dict[int, list[_Segment]], size_hw: tuple[int, int]) -> Scan:
    frame, (offset, header) = segments[BASELINE][0].payload, segments[SCAN][0]
    if header[:1] != frame[5:6] or header[1:-3:2] != frame[6::3] or header[-3:] != b"\0\x3f\0":
        raise NotExact("the JPEG stores its components in separate scans")
    tables = _huffman_tables(segments[HUFFMAN_TABLES])
    names = [name for choice in header[2:-3:2] for name in (choice >> 4, 0x10 | choice & 15)]
    if not tables.keys() >= set(names):
        raise NotExact(IRREGULAR)

    across, down = divmod(frame[7], 16)
    mcus = -(-size_hw[1] // (8 * across)) * -(-size_hw[0] // (8 * down))
    per_mcu = across * down + frame[5] - 1
    intervals = [int.from_bytes(segment.payload, "big") for segment in segments[RESTART_INTERVAL]]
    per_restart = min((intervals or [0])[-1] or mcus, mcus)
    offsets = tuple(tables[name] for name in names)
    return Scan(file, offset + len(header), mcus * per_mcu, across * down, per_mcu, per_restart * per_mcu, offsets)


def _huffman_tables(segments: list[_Segment]) -> dict[int, int]:
    """Where in the file each table starts, by its class and number."""
    tables = {}
    for offset, payload in segments:
        at = 0
        while at < len(payload):
            tables[payload[at]] = offset + at + 1
            at += 17 + sum(payload[at + 1 : at + 17])
        if at != len(payload):
            raise NotExact(IRREGULAR)
    return tables


def _orientation(exif: list[_Segment]) -> Orientation:
    """OpenCV has its own ways with odd or broken EXIF, so it is given the same EXIF on a tiny picture."""
    if not exif:
        return Orientation.UPRIGHT
    marker = _marker_file()
    headers = b"".join(struct.pack(">BBH", 0xFF, EXIF, len(payload) + 2) + payload for _, payload in exif)
    shown = cv2.imdecode(np.frombuffer(marker[:2] + headers + marker[2:], np.uint8), cv2.IMREAD_COLOR)
    if shown is None:
        raise NotExact(IRREGULAR)
    return Orientation.of_marker(shown)


@functools.cache
def _marker_file() -> bytes:
    return cv2.imencode(".jpg", Orientation.marker())[1].tobytes()
