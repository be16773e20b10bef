"""Turns a demuxed video stream into packets for NVDEC, or says why NVDEC would not be exact."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import av

from yolo_dali.decoders import probes
from yolo_dali.decoders.nvdec_session import video_limits
from yolo_dali.device.card import Card
from yolo_dali.render.pictures import PixelFormat
from yolo_dali.runtime.errors import Damaged, NotExact, Retouched
from yolo_dali.video.bitstream import INTERLACED, framer_for
from yolo_dali.video.packet import NO_FORMAT, Packet, Role, VideoFormat
from yolo_dali.video.tags import LAYOUTS, ColourTags, decode_alone

# The profiles that NVDEC decodes to the same planes as FFmpeg.
PROFILES = {
    "h264": ("Baseline", "Constrained Baseline", "Main", "High"),
    "hevc": ("Main", "Main 10"),
    "vp8": (None,),
    "vp9": ("Profile 0", "Profile 2"),
}
HDR_TRANSFERS = (16, 18)  # PQ and HLG
OTHER_COLOURS = (
    "OpenCV converts these colours in a way the kernel does not "
    "(HDR, wide gamut, an ARM build, or 10 bits in full range or before OpenCV 4.13)"
)


def codec_of(stream: av.VideoStream) -> str:
    return stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"


def is_interlaced(stream: av.VideoStream) -> bool:
    progressive = 1  # AV_FIELD_PROGRESSIVE; zero is unknown.
    return bool(stream.codec_context) and stream.codec_context.field_order > progressive


def demuxed(
    card: Card, stream: av.VideoStream, coded_packets: Iterable[av.Packet], may_change_format: bool
) -> Iterator[Packet]:
    """They must start at an entry. Raises `NotExact` where the card has to stop.

    In a file, OpenCV scales a picture that changes size back to the first size, and we do not.
    """
    codec, context = codec_of(stream), stream.codec_context
    video_limits(card, codec)
    frame, current = framer_for(codec, context.extradata or b"", context.reorder_depth).frame, NO_FORMAT
    for coded in coded_packets:
        if not coded.size:
            continue
        if coded.is_corrupt:
            raise Damaged("a packet is incomplete")
        if coded.has_sidedata("new_extradata"):
            raise NotExact("the container swaps the codec's parameters")
        packet = frame(coded)
        if packet.signature and packet.signature != current.signature:
            pixels = _pixel_format(card, stream, coded)
            if not (may_change_format or current is NO_FORMAT or pixels == current.pixels):
                raise NotExact("the size or the colour tags change within the file")
            current = VideoFormat(codec, pixels, packet.signature)
        if current is NO_FORMAT:
            raise NotExact("the video does not start at a self-contained key frame")
        if packet.role is not Role.ORPHAN:
            packet.format, packet.is_discarded = current, coded.is_discard
            packet.pts, packet.dts = coded.pts, coded.dts
            yield packet


def _pixel_format(card: Card, stream: av.VideoStream, key_packet: av.Packet) -> PixelFormat:
    codec = codec_of(stream)
    frame = decode_alone(stream, key_packet)
    if not (layout := LAYOUTS.get(frame.format.name)):
        raise NotExact(f"the pixel format is {frame.format.name}, not 4:2:0 with 8 or 10 bits")
    if frame.interlaced_frame or is_interlaced(stream):
        raise Retouched(INTERLACED)
    if stream.codec_context.profile not in PROFILES[codec]:
        raise NotExact(f"the {codec} profile is {stream.codec_context.profile}")
    if frame.height % 2 or frame.width % 2:
        raise NotExact("the width or height is odd")
    size_hw, limits = (frame.height, frame.width), video_limits(card, codec, layout.extra_bits)
    if not all(low <= side <= high for low, side, high in zip(limits.min_hw, size_hw, limits.max_hw, strict=True)):
        raise NotExact(f"NVDEC takes {codec} only {limits.sizes}")
    if layout.extra_bits and frame.color_trc in HDR_TRANSFERS:
        raise NotExact("the video is HDR")
    if not (found := card.keep(probes.conversion_for, ColourTags.of(codec, frame))):
        raise NotExact(OTHER_COLOURS)
    return PixelFormat(layout, size_hw, probes.orientation_for(-frame.rotation % 360), conversion=found[1])
