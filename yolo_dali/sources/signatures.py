"""What the structure of a picture file says of it: whether it is a HEIF photo, and whether it moves."""

from __future__ import annotations

import mmap
import struct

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


def boxed_photo_format(path: str) -> str:
    """Names the format of a photo in MP4's boxes, such as "HEIC". FFmpeg would take its tiles for video streams."""
    with open(path, "rb") as file:
        head = file.read(MAX_BRANDS_BYTES)
    box = head[: int.from_bytes(head[:4])] if head[4:8] == b"ftyp" else b""
    brands = {box[start : start + 4] for start in range(8, len(box), 4)}
    return next((name for brand, name in PHOTO_BRANDS.items() if brand in brands), "")


def is_animated(data: Data) -> bool:
    """Returns whether this is a video that OpenCV's image reader would take for its first frame."""
    if data[:3] == JPEG_START:
        return _is_mjpeg(data)
    return _is_apng(data) if data[:8] == PNG_START else data[:4] == b"GIF8"


def _is_mjpeg(data: Data) -> bool:
    """In MJPEG a picture of the same size follows at once. A thumbnail is in the header, and a preview is smaller."""
    scan_start, packed_size = _jpeg_header(data, 0)
    if scan_start < 0 or (second := _next_jpeg(data, scan_start)) < 0:
        return False
    if any(data.find(tag, 0, scan_start) >= 0 for tag in COMPANION_TAGS):
        return False
    follows_at_once = data[scan_start:second].rstrip(PADDING).endswith(JPEG_END)
    return follows_at_once and _jpeg_header(data, second)[1] == packed_size


def _next_jpeg(data: Data, start: int) -> int:
    """Finds the next JPEG's start, or returns -1. `find` alone would take many times longer over every lone JPEG."""
    marker = int.from_bytes(JPEG_START[:2], "little")
    for offset in range(start, min(len(data) - 2, MAX_MJPEG_FRAME_BYTES), SEARCH_STEP_BYTES):
        pairs = min(SEARCH_STEP_BYTES, len(data) - offset - 1) // 2
        if any((np.frombuffer(data, "<u2", pairs, offset + shift) == marker).any() for shift in (0, 1)):
            return data.find(JPEG_START, offset, MAX_MJPEG_FRAME_BYTES)
    return -1


def _jpeg_header(data: Data, start: int) -> tuple[int, bytes | None]:
    """Returns where the scan starts and the bytes that give the picture's size, or -1 and None."""
    position, packed_size = start + 2, b""
    while position + 4 <= len(data) and data[position] == 0xFF:
        marker, length = struct.unpack_from(">xBH", data, position)
        if marker == START_OF_SCAN:
            return position, packed_size
        if marker in START_OF_FRAME:
            packed_size = data[position + 5 : position + 9]
        position += 1 if marker == 0xFF else 2 + length  # Fill bytes may precede a marker.
    return -1, None


def _is_apng(data: Data) -> bool:
    position = len(PNG_START)
    while position + 12 <= len(data):
        length, name, frames = struct.unpack_from(">I4sI", data, position)
        if name in (b"acTL", b"IDAT"):
            return name == b"acTL" and frames > 1
        position += 12 + length
    return False
