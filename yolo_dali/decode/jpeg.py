"""Decides which JPEG files the hardware engine decodes exactly as libjpeg does."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator

import cv2
import numpy as np

from yolo_dali.gpu.card import Card
from yolo_dali.gpu.draw import draws_the_same
from yolo_dali.gpu.engines import JpegDecoder
from yolo_dali.picture import Layout, NotExact, Orientation, PixelFormat
from yolo_dali.threads import once

SIGNATURE = b"\xff\xd8\xff"
BASELINE, HUFFMAN_TABLES, FIRST_RESTART, END_OF_IMAGE, SCAN = 0xC0, 0xC4, 0xD0, 0xD9, 0xDA
QUANTISATION_TABLES, RESTART_INTERVAL, JFIF, EXIF, ADOBE, COMMENT = 0xDB, 0xDD, 0xE0, 0xE1, 0xEE, 0xFE
MIN_SIDE = 8  # libjpeg upsamples very narrow pictures in another way.
MAX_SIDE = 16384
LAYOUTS = {
    b"\x11": Layout.JPEG_GREY,
    b"\x11\x11\x11": Layout.JPEG_444,
    b"\x21\x11\x11": Layout.JPEG_422,
    b"\x22\x11\x11": Layout.JPEG_420,
}
IRREGULAR = "the JPEG data is cut off or irregular"


def pixel_format(data: bytes) -> PixelFormat:
    """Raises `NotExact` for any file but a whole, plain, baseline JPEG."""
    if not data.startswith(SIGNATURE):
        raise NotExact("the card decodes no still image but JPEG")
    segments: dict[int, list[bytes]] = {}
    for marker, payload, scan_start in _segments(data):  # noqa: B007  The last one ends where the scan starts.
        segments.setdefault(marker, []).append(payload)
    tables = {BASELINE, HUFFMAN_TABLES, QUANTISATION_TABLES, SCAN}
    if {marker for marker in segments if not JFIF <= marker <= COMMENT} - {RESTART_INTERVAL} != tables:
        raise NotExact("the JPEG is progressive, or otherwise not plain baseline")

    frame, scan = segments[BASELINE][0], segments[SCAN][0]
    if len(segments[BASELINE]) > 1 or len(frame) < 9 or len(frame) != 6 + 3 * frame[5]:
        raise NotExact(IRREGULAR)
    bits, height, width, _ = struct.unpack_from(">BHHB", frame)
    components, layout = frame[6::3], LAYOUTS.get(frame[7::3])
    stored_as_rgb = components == b"RGB" or any(adobe[11:12] != b"\1" for adobe in segments.get(ADOBE, []))
    if bits != 8 or layout is None or (stored_as_rgb and layout is not Layout.JPEG_GREY):
        raise NotExact("the JPEG is not grey, or YCbCr in 4:4:4, 4:2:2 or 4:2:0")
    if not MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise NotExact(f"the JPEG engine takes sides from {MIN_SIDE} to {MAX_SIDE} pixels")
    if scan[1:-3:2] != components or scan[-3:] != b"\0\x3f\0":
        raise NotExact("the JPEG stores its components in separate scans")

    block_width, block_height = (8 * factor for factor in divmod(frame[7], 16))
    blocks = -(-width // block_width) * -(-height // block_height)
    interval = int.from_bytes(segments.get(RESTART_INTERVAL, [b""])[-1], "big")
    _check_scan(data, scan_start, restarts=(blocks - 1) // interval if interval else 0)
    return PixelFormat(layout, (height, width), _orientation(segments.get(EXIF, [])))


def _segments(data: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yields each header's marker, payload and end, up to that of the scan."""
    at, marker = 2, 0
    while marker != SCAN:
        if at + 4 > len(data):
            raise NotExact(IRREGULAR)
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF or length < 2:
            raise NotExact(IRREGULAR)
        start, at = at + 4, at + 2 + length
        yield marker, data[start:at], at


def _check_scan(data: bytes, start: int, restarts: int) -> None:
    """The scan must hold its restart markers in order, and no other marker before its end."""
    scan = np.frombuffer(data, np.uint8)[start:]
    after_lead = scan[np.flatnonzero(scan[:-1] == 0xFF) + 1]
    expected = np.append(FIRST_RESTART + np.arange(restarts) % 8, END_OF_IMAGE)
    if not np.array_equal(after_lead[after_lead != 0][: restarts + 1], expected):
        raise NotExact(IRREGULAR)


def _orientation(exif_segments: list[bytes]) -> Orientation:
    """OpenCV has its own ways with odd or broken EXIF, so it is given the same EXIF on a tiny picture."""
    if not exif_segments:
        return Orientation.UPRIGHT
    marker = _marker_file()
    headers = b"".join(struct.pack(">BBH", 0xFF, EXIF, len(exif) + 2) + exif for exif in exif_segments)
    shown = cv2.imdecode(np.frombuffer(marker[:2] + headers + marker[2:], np.uint8), cv2.IMREAD_COLOR)
    if shown is None:
        raise NotExact(IRREGULAR)
    return Orientation.of_marker(shown)


@functools.cache
def _marker_file() -> bytes:
    return cv2.imencode(".jpg", Orientation.marker())[1].tobytes()


@once
def exact_jpeg_decoder(card: Card) -> JpegDecoder | str:
    """The card's JPEG decoder if it matches OpenCV on trial pictures, or else the reason why not."""
    noise = np.random.default_rng(0).integers(0, 256, (67, 83, 3), dtype=np.uint8)
    factors = (0x111111, 0x211111, 0x221111)
    files = [cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1] for factor in factors]
    files.append(cv2.imencode(".jpg", noise[..., 0])[1])
    with card.working():
        try:
            decoder = card.jpeg_decoder()
            pictures = decoder.decode([(file.tobytes(), pixel_format(file.tobytes())) for file in files])
        except NotExact as refusal:
            return str(refusal)
        for file, picture in zip(files, pictures, strict=True):
            if not draws_the_same(card, picture.planes, picture.format, cv2.imdecode(file, cv2.IMREAD_COLOR)):
                return "the card's JPEG engine does not give the same pixels as this OpenCV"
    return decoder
