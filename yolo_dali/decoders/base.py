"""The one shape of a video decoder. It starts no thread, and serves files and cameras alike."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import av

from yolo_dali.decoders.events import DecoderName
from yolo_dali.render.pictures import Pictures, PixelFormat
from yolo_dali.video.bitstream import Framer
from yolo_dali.video.packet import Packet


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
