"""What decoding reports, in order. `file` is an index into the list of files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import cv2

from yolo_dali.picture import Picture


@dataclass(frozen=True)
class Decoder:
    """The decoder that a file or camera got. `reason` says why OpenCV was used, where it was."""

    name: Literal["nvdec", "nvjpeg", "opencv"]
    reason: str = ""
    from_frame: int = 0


@dataclass(frozen=True)
class Event:
    file: int


@dataclass(frozen=True)
class Opened(Event):
    capture: cv2.VideoCapture | None


@dataclass(frozen=True)
class Routed(Event):
    decoder: Decoder


@dataclass(frozen=True)
class Decoded(Event):
    picture: Picture
    number: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Problem(Event):
    cause: str
    unreadable: bool = False


@dataclass(frozen=True)
class Ended(Event):
    """A video is over. What follows for the same file comes from overtaken work."""
