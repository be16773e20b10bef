"""Tells an image from a video from neither, where no suffix says."""

from __future__ import annotations

from typing import Literal

import av
import cv2

from yolo_dali.memory import AsFile, InMemory

Kind = Literal["image", "video"]

TEXT_ART = ("adf", "bin", "idf", "tty", "xbin")  # FFmpeg would draw a label file as a video of its text.
# These hold all their data themselves. Playlists and the like would have FFmpeg open other files and addresses.
SELF_CONTAINED = "asf,avi,dhav,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,nut,ogg,yuv4mpegpipe"
JPEG_START = b"\xff\xd8\xff"


def kind_by_content(path: str, **limits: str) -> Kind | None:
    """Raises `OSError` if the file cannot be read. `limits` are FFmpeg's options."""
    with open(path, "rb") as file:
        may_be_animated = file.read(4) == b"GIF8"
        # OpenCV crashes on a name that is not valid UTF-8.
        if not may_be_animated and cv2.haveImageReader(f"/dev/fd/{file.fileno()}"):
            return "image"
    return "video" if _holds_video(path, limits) else None


def examine(source: InMemory) -> Kind:
    """What is neither gets a `problem`, and counts as an unreadable image."""
    if isinstance(source.content, bytes) and not source.content.startswith(JPEG_START):
        file = AsFile(source)
        if kind := kind_by_content(file.path, format_whitelist=SELF_CONTAINED):
            return kind
        source.problem = "it is neither an image nor a self-contained video"
        if not source.content:
            source.problem = "it is empty; a file object is read from its current position"
    return "image"


def _holds_video(path: str, limits: dict[str, str]) -> bool:
    try:
        with av.open(path, "r", container_options={"codec_whitelist": "none", **limits}) as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
            return bool(streams) and container.format.name not in TEXT_ART
    except UnicodeDecodeError:  # PyAV 18 found metadata, in another encoding.
        return True
    except av.FFmpegError:
        return False
