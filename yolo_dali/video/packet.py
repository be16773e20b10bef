"""One coded picture on its way to a decoder."""

import enum
from dataclasses import dataclass

import av

from yolo_dali.render.pictures import Layout, PixelFormat
from yolo_dali.video.sampling import Position

# Mirrored in nvdec.c.
UNWANTED, IN_ANY_PLACE = -1, -2

MAX_HELD_FRAMES = 32  # FFmpeg holds up to 16 to reorder them, and one for each of up to 16 threads.


class Role(enum.IntEnum):
    """What a picture means to a decoder that starts or stops near it. Mirrored in stream.h."""

    ORDINARY = 0
    RESET = 1  # Nothing after it refers to anything before it.
    OPEN_ENTRY = 2  # Only the leading pictures after it refer to anything before it.
    LEADING = 3  # Decoded after an entry, and shown before it.
    HIDDEN = 4  # Decoded, but not shown.
    ORPHAN = 5  # A leading picture whose references the stream does not hold.


@dataclass(frozen=True, eq=False)
class VideoFormat:
    """One object serves all packets until the stream's parameters, its `signature`, change."""

    codec: str
    pixels: PixelFormat
    signature: bytes


NO_FORMAT = VideoFormat("", PixelFormat(Layout.NV12, (0, 0)), b"")


@dataclass(eq=False, slots=True)
class Packet:
    """A coded picture. Framing, demuxing and numbering each fill in a few of its fields."""

    # From the bitstream. An entry, where decoding can start, has a signature and brings all the headers it needs.
    data: bytes
    role: Role
    order: int  # Rises in display order.
    reorder_depth: int = 0  # How many pictures FFmpeg holds back here.
    signature: bytes = b""
    coded: av.Packet | None = None  # It replaces `data` where FFmpeg gets the packet as it came.

    # From the container.
    format: VideoFormat = NO_FORMAT
    pts: int | None = None
    dts: int | None = None
    is_discarded: bool = False

    # From numbering. A wanted frame has a position, and a place among the wanted.
    position: Position | None = None
    place: int = UNWANTED
    is_settled: bool = False
