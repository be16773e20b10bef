"""Tells an image from a video from neither, for a file whose suffix does not say."""

from __future__ import annotations

from typing import Literal

import av
import cv2

Kind = Literal["image", "video"]

TEXT_ART = ("adf", "bin", "idf", "tty", "xbin")  # FFmpeg would draw a label file as a video of its text.


def kind_by_content(path: str) -> Kind | None:
    """Raises `OSError` if the file cannot be read."""
    with open(path, "rb") as file:
        may_be_animated = file.read(4) == b"GIF8"
        # OpenCV crashes on a name that is not valid UTF-8.
        if not may_be_animated and cv2.haveImageReader(f"/dev/fd/{file.fileno()}"):
            return "image"
    return "video" if _holds_video(path) else None


def _holds_video(path: str) -> bool:
    try:
        with av.open(path, "r", container_options={"codec_whitelist": "none"}) as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
            return bool(streams) and container.format.name not in TEXT_ART
    except UnicodeDecodeError:  # PyAV 18 found metadata, in another encoding.
        return True
    except av.FFmpegError:
        return False
