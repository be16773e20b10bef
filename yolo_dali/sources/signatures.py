"""What the structure of a picture file says of it: whether it is a HEIF photo, and whether it moves."""

from __future__ import annotations

import mmap
import struct
from typing import NamedTuple

import numpy as np

Data = bytes | mmap.mmap

JPEG_START, JPEG_END, PNG_START = b"\xff\xd8\xff", b"\xff\xd9", b"\x89PNG\r\n\x1a\n"
START_OF_SCAN, START_OF_FRAME = 0xDA, (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB)
# These announce that the pictures which follow belong to the first: other views, a depth map or a gain map.
COMPANION_TAGS = (b"MPF\0", b"http://ns.google.com/photos/")
PADDING = b"\0\xff\r\n"
MAX_MJPEG_FRAME_BYTES, SEARCH_STEP_BYTES = 2**26, 2**18
# Photos in MP4's boxes. The specific brands come first.
PHOTO_BRANDS = {
    b"avif": "AVIF", b"heic": "HEIC", b"heix": "HEIC", b"heim": "HEIC", b"heis": "HEIC", b"crx ": "Canon raw",
    b"mif1": "HEIF", b"mif2": "HEIF", b"mif3": "HEIF",
}  # fmt: skip
MAX_BRANDS_BYTES = 256


class _JpegHeader(NamedTuple):
    end: int
    packed_size: bytes


def boxed_photo_format(path: str) -> str:
    """Such as "HEIC", or nothing. FFmpeg takes these for videos, with a stream for each tile and thumbnail."""
    with open(path, "rb") as file:
        head = file.read(MAX_BRANDS_BYTES)
    box = head[: int.from_bytes(head[:4])] if head[4:8] == b"ftyp" else b""
    brands = {box[start : start + 4] for start in range(8, len(box), 4)}
    return next((name for brand, name in PHOTO_BRANDS.items() if brand in brands), "")


def is_animated(data: Data) -> bool:
    """Whether this is a video that OpenCV's image reader would take for its first frame."""
    if data[:3] == JPEG_START:
        return _is_mjpeg(data)
    return _is_apng(data) if data[:8] == PNG_START else data[:4] == b"GIF8"


def _is_mjpeg(data: Data) -> bool:
    """A picture of the same size follows at once. A thumbnail lies within the header, and a preview is smaller."""
    if not (first := _jpeg_header(data, 0)):
        return False
    start = _next_jpeg(data, first.end)
    if start < 0 or any(data.find(tag, 0, first.end) >= 0 for tag in COMPANION_TAGS):
        return False
    second = _jpeg_header(data, start)
    follows_at_once = data[first.end : start].rstrip(PADDING).endswith(JPEG_END)
    return follows_at_once and second is not None and second.packed_size == first.packed_size


def _next_jpeg(data: Data, start: int) -> int:
    """As `find`, which alone would take many times longer over every lone JPEG."""
    marker = int.from_bytes(JPEG_START[:2], "little")
    for offset in range(start, min(len(data) - 2, MAX_MJPEG_FRAME_BYTES), SEARCH_STEP_BYTES):
        pairs = min(SEARCH_STEP_BYTES, len(data) - offset - 1) // 2
        if any((np.frombuffer(data, "<u2", pairs, offset + shift) == marker).any() for shift in (0, 1)):
            return data.find(JPEG_START, offset, MAX_MJPEG_FRAME_BYTES)
    return -1


def _jpeg_header(data: Data, start: int) -> _JpegHeader | None:
    position, packed_size = start + 2, b""
    while position + 4 <= len(data) and data[position] == 0xFF:
        marker, length = struct.unpack_from(">xBH", data, position)
        if marker == START_OF_SCAN:
            return _JpegHeader(position, packed_size)
        if marker in START_OF_FRAME:
            packed_size = data[position + 5 : position + 9]
        position += 1 if marker == 0xFF else 2 + length  # Fill bytes may precede a marker.
    return None


def _is_apng(data: Data) -> bool:
    position = len(PNG_START)
    while position + 12 <= len(data):
        length, name, frames = struct.unpack_from(">I4sI", data, position)
        if name in (b"acTL", b"IDAT"):
            return name == b"acTL" and frames > 1
        position += 12 + length
    return False
