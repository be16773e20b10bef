"""Tells an image from a video from neither, where no suffix says."""

from __future__ import annotations

import mmap
import os
import re
from typing import Literal

import av
import cv2

from yolo_dali.sources.memory import AsFile, InMemory
from yolo_dali.sources.signatures import JPEG_START, boxed_photo_format, is_animated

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
