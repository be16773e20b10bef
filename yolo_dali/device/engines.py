"""What the rest of the package asks of a decode engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from yolo_dali.render.pictures import Picture, PixelFormat

DAMAGE_REPORTED_FOR = ("h264", "hevc")
DECODERS_PER_ENGINE = 2


class VideoLimits(NamedTuple):
    """The coded sizes that the card takes for one codec."""

    engines: int
    min_hw: tuple[int, int]
    max_hw: tuple[int, int]

    @property
    def decoders(self) -> int:
        """How many it takes to keep every engine busy."""
        return DECODERS_PER_ENGINE * self.engines

    @property
    def sizes(self) -> str:
        return "from {1}x{0} to {3}x{2}".format(*self.min_hw, *self.max_hw)


class VideoDecoder(Protocol):
    """Decodes runs of packets. Each run starts at a key frame and shares no state with the last.

    `feed` and `finish` return the frames that became ready, in display order, as (number,
    picture). A frame that was not wanted has no picture. `end` drops what is left of a run.
    """

    setup: tuple[str, tuple[int, int]] | None
    """The codec and size of the last run. Another run of the same kind starts much sooner."""

    def begin(self, codec: str, pixels: PixelFormat) -> None: ...
    def feed(self, data: bytes, number: int, wanted: bool) -> list[tuple[int, Picture | None]]: ...
    def finish(self) -> list[tuple[int, Picture | None]]: ...
    def end(self) -> None: ...
    def close(self) -> None: ...


class JpegDecoder(Protocol):
    """Decodes baseline JPEG files to their stored planes. Threads may share one."""

    def decode(self, files: Sequence[tuple[bytes, PixelFormat]]) -> list[Picture]: ...
