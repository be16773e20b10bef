"""Tells from a file's content whether it is an image, a video or neither."""

import mmap
import os
import re
import struct
from collections.abc import Iterator
from typing import Literal

import av
import cv2
import numpy as np

from yolo_dali.sources.memory import AsFile, InMemory

MediaKind = Literal["image", "video"]

TEXT_ART = ("adf", "bin", "idf", "tty", "xbin")  # FFmpeg would draw a label file as a video of its text.
# These hold all their data themselves. Playlists and the like would have FFmpeg open other files and addresses.
SELF_CONTAINED = (
    "apng,asf,av1,avi,dhav,flv,gif,h263,h264,hevc,ivf,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,mpjpeg,"
    "mxf,nut,obu,ogg,rm,swf,wtv,yuv4mpegpipe"
)
CONTAINER_STARTS = {
    "an MP4 or MOV": rb"....(ftyp|moov|mdat|wide)",
    "a Matroska or WebM": rb"\x1a\x45\xdf\xa3",
    "an AVI": rb"RIFF....AVI ",
}
CONVERT = "convert it to JPEG or PNG"
Data = bytes | mmap.mmap

JPEG_START, JPEG_END, PNG_START = b"\xff\xd8\xff", b"\xff\xd9", b"\x89PNG\r\n\x1a\n"
JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # It matches the end, and all that have a length.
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


def kind_by_content(path: str, **limits: str) -> MediaKind | None:
    """Raises `OSError` if the file cannot be read. `limits` are FFmpeg's options."""
    if boxed_photo_format(path):
        return "image"
    if _is_animated(path) and _holds_video(path, limits):
        return "video"
    if _has_image_reader(path):
        return "image"
    return "video" if _holds_video(path, limits) else None


def why_photo_is_unreadable(path: str) -> str:
    """Names a format that the installed OpenCV lacks, or says nothing."""
    if (name := boxed_photo_format(path)) and not _has_image_reader(path):
        return f"it is a photo in the {name} format, which OpenCV {cv2.__version__} does not read; {CONVERT}"
    return ""


def examine(source: InMemory) -> MediaKind:
    """Returns the source's kind. Content that cannot be read gets a `problem`, and counts as an image."""
    content = source.content
    if not isinstance(content, bytes) or (content.startswith(JPEG_START) and not is_animated(content)):
        return "image"
    if not content:
        source.problem = "it is empty; a file object is read from its current position"
        return "image"
    file = AsFile(source)
    kind, source.problem = examine_file(file.path)
    return kind


def examine_file(path: str) -> tuple[MediaKind, str]:
    """Returns the file's kind by its content alone, and why the file is not worth opening, if it is not."""
    if kind := kind_by_content(path, format_whitelist=SELF_CONTAINED):
        return kind, why_photo_is_unreadable(path)
    with open(path, "rb") as file:
        head = file.read(12)
    if name := next((name for name, start in CONTAINER_STARTS.items() if re.match(start, head, re.DOTALL)), ""):
        if _holds_video(path, {"format_whitelist": SELF_CONTAINED}) is not None:
            return "image", f"it is {name} file with no video in it"
        return "image", f"it is {name} file that is cut off, damaged or still being written"
    return "image", "it is neither an image nor a self-contained video" if head else "it is empty"


def _is_animated(path: str) -> bool:
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return False
        with mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ) as data:
            return is_animated(data)


def _has_image_reader(path: str) -> bool:
    with open(path, "rb") as file:  # OpenCV crashes on a name that is not valid UTF-8.
        return cv2.haveImageReader(f"/dev/fd/{file.fileno()}")


def _holds_video(path: str, limits: dict[str, str]) -> bool | None:
    """Returns None if FFmpeg cannot open the file. No decoder is started."""
    try:
        with av.open(path, "r", container_options={"codec_whitelist": "none", **limits}) as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
            return bool(streams) and container.format.name not in TEXT_ART
    except UnicodeDecodeError:  # PyAV 18 found metadata, in another encoding.
        return True
    except av.FFmpegError:
        return None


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
    """Tells whether a JPEG of the same size follows at once. A thumbnail is in the header, and a preview smaller."""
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
    packed_size = b""
    for code, position in jpeg_markers(data, start):
        if code == START_OF_SCAN:
            return position, packed_size
        if code in START_OF_FRAME:
            packed_size = data[position + 5 : position + 9]
    return -1, None


def jpeg_markers(data: Data, start: int = 0) -> Iterator[tuple[int, int]]:
    """Yields each marker's code and position, up to the end marker. It steps over the content of segments."""
    position, code = start + 2, 0
    while code != JPEG_END[1] and (marker := JPEG_MARKER.search(data, position)):
        yield (code := marker[0][1]), marker.start()
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])


def _is_apng(data: Data) -> bool:
    position = len(PNG_START)
    while position + 12 <= len(data):
        length, name, frames = struct.unpack_from(">I4sI", data, position)
        if name in (b"acTL", b"IDAT"):
            return name == b"acTL" and frames > 1
        position += 12 + length
    return False
