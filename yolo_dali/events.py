"""What decoding reports, in order. `file` is an index into the list of files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2

from yolo_dali.render.pictures import Picture


@dataclass(frozen=True)
class Decoder:
    """The decoder that a file or camera got. `reason` says why OpenCV was used, where it was."""

    name: Literal["nvdec", "nvjpeg", "opencv"]
    reason: str = ""
    from_frame: int = 0


class Position(NamedTuple):
    """What OpenCV's capture reports once it has read a frame. The time is None where only OpenCV can tell."""

    frames: int = 0
    milliseconds: float | None = None


START = Position()


@dataclass(slots=True)
class Event:
    file: int


@dataclass(slots=True)
class Opened(Event):
    capture: cv2.VideoCapture | None


@dataclass(slots=True)
class Routed(Event):
    decoder: Decoder


@dataclass(slots=True)
class Decoded(Event):
    picture: Picture
    number: int = 0
    seconds: float = 0.0
    position: Position = START


@dataclass(slots=True)
class Problem(Event):
    cause: str
    unreadable: bool = False


@dataclass(slots=True)
class Ended(Event):
    """A video is over. What follows for the same file comes from overtaken work."""
