"""Turns a demuxed video stream into packets that know their role and their format."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction

import av

from yolo_dali.render.pictures import PixelFormat
from yolo_dali.runtime.errors import Damaged, NotExact, Retouched
from yolo_dali.video.bitstream import Framer, PassingFramer
from yolo_dali.video.packet import NO_FORMAT, Packet, Role, VideoFormat

PACKETS_TO_JOIN = 2  # FFmpeg's parser moves the mark of a gap to the packet before the one that it lies in.
CHANGE = "the size or the colour tags change within the file"


def codec_of(stream: av.VideoStream) -> str:
    return stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"


def pixel_aspect_of(stream: av.VideoStream) -> Fraction:
    """Returns a pixel's width over its height."""
    ratio = stream.sample_aspect_ratio
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)


def is_interlaced(stream: av.VideoStream) -> bool:
    progressive = 1  # AV_FIELD_PROGRESSIVE; zero is unknown.
    return bool(stream.codec_context) and stream.codec_context.field_order > progressive


def across_joins(packets: Iterable[av.Packet], container_name: str) -> Iterator[av.Packet]:
    """Clears the false mark of damage that FFmpeg sets where two transport streams are joined.

    Their counters jump there, as they do at a loss. A key frame follows a join, and the decoder judges the rest.
    """
    ahead, packets = deque[av.Packet](), iter(packets)
    while (packet := ahead.popleft() if ahead else next(packets, None)) is not None:
        if packet.is_corrupt and container_name in ("mpegts", "hls"):
            ahead.extend(itertools.islice(packets, PACKETS_TO_JOIN - len(ahead)))
            packet.is_corrupt = not any(later.is_keyframe for later in ahead)
        yield packet


def framed(
    codec: str,
    coded_packets: Iterable[av.Packet],
    framer: Framer,
    pixel_format: Callable[[av.Packet], PixelFormat],
    may_change_format: bool,
) -> Iterator[Packet]:
    """Frames packets that start at a key frame, and raises `NotExact` where the decoder has to stop.

    In a file, OpenCV scales a picture that changes size back to the first size, and we do not.
    """
    frame, current = framer.frame, NO_FORMAT
    # A gap in a live transport stream marks the whole packet before it, and these decoders tell what is damaged.
    is_judged_later = isinstance(framer, PassingFramer) and codec in ("h264", "hevc")
    for coded in coded_packets:
        if not coded.size:
            continue
        if coded.is_corrupt and not is_judged_later:
            raise Damaged("a packet is incomplete")
        if coded.has_sidedata("new_extradata") and not isinstance(framer, PassingFramer):
            raise NotExact("the container swaps the codec's parameters")
        packet = frame(coded)
        if packet.signature and packet.signature != current.signature:
            pixels = pixel_format(coded)
            if not (may_change_format or current is NO_FORMAT or pixels == current.pixels):
                raise (Retouched if pixels.stored_hw == current.pixels.stored_hw else NotExact)(CHANGE)
            current = VideoFormat(codec, pixels, packet.signature)
        if current is NO_FORMAT:
            raise NotExact("the video does not start at a self-contained key frame")
        if packet.role is not Role.ORPHAN:
            packet.format, packet.is_discarded = current, coded.is_discard
            packet.pts, packet.dts = coded.pts, coded.dts
            yield packet
