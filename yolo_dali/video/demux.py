"""Turns a demuxed video stream into packets for NVDEC, or says why NVDEC would not be exact."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av

from yolo_dali.device.card import Card
from yolo_dali.device.engines import VideoLimits
from yolo_dali.render.pictures import Damaged, Layout, NotExact, PixelFormat
from yolo_dali.video import probes
from yolo_dali.video.bitstream import Unit, framer_for
from yolo_dali.video.tags import ColourTags, decode_alone

# The profiles that NVDEC decodes to the same planes as FFmpeg.
PROFILES = {
    "h264": ("Baseline", "Constrained Baseline", "Main", "High"),
    "hevc": ("Main",),
    "vp8": (None,),
    "vp9": ("Profile 0",),
}


class Coded(NamedTuple):
    unit: Unit
    pixels: PixelFormat
    pts: int | None
    discarded: bool
    dts: int | None
    reorder_depth: int


def codec_of(stream: av.VideoStream) -> str:
    return stream.codec_context.codec.canonical_name if stream.codec_context else "unknown"


def is_interlaced(stream: av.VideoStream) -> bool:
    progressive = 1  # AV_FIELD_PROGRESSIVE; zero is unknown.
    return bool(stream.codec_context) and stream.codec_context.field_order > progressive


@functools.cache
def video_limits(card: Card, codec: str) -> VideoLimits:
    if codec not in PROFILES:
        raise NotExact(f"NVDEC is not exact for {codec} video")
    with card.working():
        return card.video_limits(codec)


def coded_pictures(card: Card, stream: av.VideoStream, packets: Iterable[av.Packet]) -> Iterator[Coded]:
    """The packets must start at an entry point. Raises `NotExact` where the card has to stop."""
    codec = codec_of(stream)
    video_limits(card, codec)
    framer = framer_for(codec, stream.codec_context.extradata or b"", stream.codec_context.reorder_depth)
    pixels, signature = None, b""
    for packet in packets:
        if not packet.size:
            continue
        if packet.is_corrupt:
            raise Damaged("a packet is incomplete")
        if packet.has_sidedata("new_extradata"):
            raise NotExact("the container swaps the codec's parameters")
        unit = framer.frame(packet)
        if unit.is_entry and (pixels is None or unit.format_signature != signature):
            pixels, signature = _pixel_format(card, stream, packet), unit.format_signature
        if pixels is None:
            raise NotExact("the video does not start at a self-contained key frame")
        yield Coded(unit, pixels, packet.pts, packet.is_discard, packet.dts, framer.reorder_depth)


def in_one_format(coded: Iterable[Coded]) -> Iterator[Coded]:
    """For files: OpenCV scales a picture that changes size back to the first size, and we do not."""
    first = None
    for item in coded:
        first = first or item.pixels
        if item.pixels is not first and item.pixels != first:
            raise NotExact("the size or the colour tags change within the file")
        yield item


def _pixel_format(card: Card, stream: av.VideoStream, key_packet: av.Packet) -> PixelFormat:
    codec = codec_of(stream)
    frame = decode_alone(stream, key_packet)
    size_hw, limits = (frame.height, frame.width), video_limits(card, codec)
    if frame.format.name not in ("yuv420p", "yuvj420p"):
        raise NotExact(f"the pixel format is {frame.format.name}, not 8-bit 4:2:0")
    if frame.interlaced_frame or is_interlaced(stream):
        raise NotExact("the video is interlaced")
    if stream.codec_context.profile not in PROFILES[codec]:
        raise NotExact(f"the {codec} profile is {stream.codec_context.profile}")
    if frame.height % 2 or frame.width % 2:
        raise NotExact("the width or height is odd")
    if not all(low <= side <= high for low, side, high in zip(limits.min_hw, size_hw, limits.max_hw, strict=True)):
        raise NotExact(f"NVDEC takes {codec} only {limits.sizes}")
    conversion = probes.conversion_for(card, ColourTags.of(codec, frame))
    if conversion is None:
        raise NotExact("OpenCV converts these colours (HDR, wide gamut or an ARM build) in a way the kernel does not")
    orientation = probes.orientation_for(-frame.rotation % 360)
    return PixelFormat(Layout.NV12, size_hw, orientation, probes.CONVERSIONS[conversion])
