"""What all decoders share: the shape of a video decoder, and the events that travel from them to the caller."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import av
import cv2
import torch

from yolo_dali.render.geometry import Geometry
from yolo_dali.render.pictures import Pictures, PixelFormat
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.logs import log
from yolo_dali.video.bitstream import Framer
from yolo_dali.video.file import VideoFile
from yolo_dali.video.packet import Packet
from yolo_dali.video.sampling import START, Position

DecoderName = Literal["nvdec", "nvjpeg", "array", "ffmpeg", "opencv"]


@dataclass(frozen=True)
class Decoder:
    """The decoder that a file or camera got. `reason` says why it is not the card, where it is not."""

    name: DecoderName
    reason: str = ""
    from_frame: int = 0

    @property
    def is_fallback(self) -> bool:
        return self.name in ("ffmpeg", "opencv")


@dataclass(slots=True)
class Event:
    file: int


@dataclass(slots=True)
class Opened(Event):
    capture: cv2.VideoCapture | None
    fps: float


@dataclass(slots=True)
class Routed(Event):
    """The decoder of the runs that follow."""

    decoder: Decoder


@dataclass(slots=True)
class Decoded(Event):
    """A run of a video's frames, or of still images. Those have a file each in `files`, and `file` is the first."""

    pictures: Pictures
    positions: Sequence[Position] = (START,)
    files: Sequence[int] = ()

    @classmethod
    def still(cls, pictures: Pictures, files: Sequence[int]) -> Decoded:
        return cls(files[0], pictures, (START,) * len(files), files)


@dataclass(slots=True)
class Rendered(Event):
    """A run of frames, with what the caller asked for. `arrays` has each one's `im` and `im0` on the host."""

    positions: Sequence[Position]
    geometry: Geometry
    images: torch.Tensor | None
    pictures: Pictures | None
    arrays: Sequence[tuple[Any, Any]] = ()
    crops: Sequence[Rendered] = ()  # The same frames once for each crop, in place of `images`.
    files: Sequence[int] = ()  # As in `Decoded`.

    @property
    def nbytes(self) -> int:
        letterbox_bytes = sum(run.images.nbytes for run in self.crops or [self] if run.images is not None)
        return letterbox_bytes + (self.pictures.nbytes if self.pictures else 0)


@dataclass(slots=True)
class Problem(Event):
    """Something to warn of, and how many of the file's frames it has cost."""

    cause: str
    lost: Literal["none", "some", "all"] = "some"

    def warn(self, path: str) -> None:
        log.warning("%s is skipped: %s" if self.lost == "all" else "%s: %s", path, self.cause)


@dataclass(slots=True)
class Refused(Event):
    """A decoder gives no more of this video. Another goes on from the first frame that the caller has not had."""

    video: VideoFile
    route: Decoder
    refusal: NotExact


@dataclass(slots=True)
class NearEnd(Event):
    """What follows was read at the end of a video. If that has grown when the caller gets here, it is read anew."""

    video: VideoFile


@dataclass(slots=True)
class Failed(Event):
    """An error that no fallback is for. It is raised at its place."""

    error: BaseException


class Session(Protocol):
    """Decodes the packets from one key frame on. `owed` counts the wanted frames that were fed and are not yet out."""

    @property
    def owed(self) -> int: ...

    def feed(self, packets: Sequence[Packet], is_last: bool = False, room: int = 0) -> Pictures | None:
        """Returns the wanted frames that became ready, in display order and complete. `room` is their usual number."""


class VideoDecoder(Protocol):
    """Decodes one stream. The constructor and each call raise `NotExact` if it cannot give OpenCV's bytes."""

    name: DecoderName
    concurrency: int  # How many sessions keep it busy.

    def framer(self) -> Framer: ...

    def pixel_format(self, key_packet: av.Packet) -> PixelFormat:
        """Returns the format of the pictures from this key frame on."""

    def working_bytes(self, pixels: PixelFormat) -> int: ...

    def session(self, key_packet: Packet, first_place: int = 0) -> AbstractContextManager[Session]: ...
