"""Decodes video with NVDEC, where that gives OpenCV's bytes."""

import contextlib
from collections.abc import Iterator

import av

from yolo_dali.decoders import hdr, probes
from yolo_dali.decoders.events import DecoderName
from yolo_dali.decoders.nvdec_session import DAMAGE_REPORTED_FOR, DecoderCache, Nvdec, video_limits
from yolo_dali.render.pictures import PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.errors import NotExact, Retouched
from yolo_dali.video.bitstream import INTERLACED, Framer, framer_for
from yolo_dali.video.demux import codec_of, is_interlaced
from yolo_dali.video.packet import Packet
from yolo_dali.video.tags import LAYOUTS, ColourTags, decode_alone

# The profiles that NVDEC decodes to the same planes as FFmpeg.
PROFILES = {
    "h264": ("Baseline", "Constrained Baseline", "Main", "High"),
    "hevc": ("Main", "Main 10"),
    "vp8": (None,),
    "vp9": ("Profile 0", "Profile 2"),
}
OTHER_COLOURS = (
    "OpenCV converts these colours in a way the kernel does not "
    "(8-bit HDR, wide gamut, an ARM build, or 10 bits in full range or before OpenCV 4.13)"
)
OVERHEAD_BYTES, SURFACES = 12 * 2**20, 9


class NvdecDecoder:
    name: DecoderName = "nvdec"

    def __init__(self, placement: Placement, stream: av.VideoStream, is_live: bool) -> None:
        self._card, self._stream, self._codec = placement.decoding_card(), stream, codec_of(stream)
        self.concurrency = video_limits(self._card, self._codec).decoders
        self._delay = 0 if is_live else 1  # A picture in flight keeps the engine busy while another is copied out.
        if is_live and self._codec not in DAMAGE_REPORTED_FOR:
            raise NotExact(f"NVDEC cannot tell a half-received {self._codec} frame from a whole one")

    def framer(self) -> Framer:
        context = self._stream.codec_context
        framer = framer_for(self._codec, context.extradata or b"", context.reorder_depth)
        return hdr.SteadyMetadata(framer) if self._codec in hdr.CODECS else framer

    def pixel_format(self, key_packet: av.Packet) -> PixelFormat:
        card, stream, codec = self._card, self._stream, self._codec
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
        tags, orientation = ColourTags.of(codec, frame), probes.orientation_for(-frame.rotation % 360)
        if layout.extra_bits and tags.transfer in hdr.TRANSFERS:
            return PixelFormat(layout, size_hw, orientation, *card.keep(hdr.Mappings).of(frame, tags))
        if not (found := card.keep(probes.conversion_for, tags)):
            raise NotExact(OTHER_COLOURS)
        return PixelFormat(layout, size_hw, orientation, found[1])

    def working_bytes(self, pixels: PixelFormat) -> int:
        """Estimates the memory that a decoder takes for its reference pictures, and for those on their way out."""
        return OVERHEAD_BYTES + SURFACES * pixels.nbytes

    @contextlib.contextmanager
    def session(self, key_packet: Packet, first_place: int = 0) -> Iterator[Nvdec]:
        card = self._card
        with card.working(), card.keep(DecoderCache).borrow(key_packet, self._delay, first_place) as session:
            yield session
