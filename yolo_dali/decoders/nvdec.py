"""Decodes video with NVDEC through the core's nvdec.c, where that gives OpenCV's bytes."""

import contextlib
import ctypes
import threading
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_uint64, c_void_p
from typing import NamedTuple

import av

from yolo_dali.decoders import hdr, probes
from yolo_dali.decoders.events import DecoderName
from yolo_dali.device.card import Card
from yolo_dali.render.pictures import Pictures, PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.runtime import core
from yolo_dali.runtime.errors import CardFailure, Damaged, NotExact, Retouched
from yolo_dali.video.bitstream import INTERLACED, Framer, framer_for
from yolo_dali.video.demux import codec_of, is_interlaced
from yolo_dali.video.packet import NO_FORMAT, UNWANTED, Packet, VideoFormat
from yolo_dali.video.tags import LAYOUTS, ColourTags, decode_alone

CODECS = {"h264": 4, "hevc": 8, "vp8": 9, "vp9": 10}
DAMAGE_REPORTED_FOR = ("h264", "hevc")
DECODERS_PER_ENGINE = 2
CUDA_OUT_OF_MEMORY = 2

# These are in the order of `Failure` in nvdec.c, from the one after CALL_FAILED.
FAILURES = (
    (NotExact, INTERLACED),
    (NotExact, "the bit depth or the chroma format changes"),
    (NotExact, "the picture changes size, or is cropped at the top or left"),
    (NotExact, "the stream's parameters change within a run of packets"),
    (Damaged, "NVDEC found damaged data"),
    (NotExact, "NVDEC does not vouch for a picture"),
    (NotExact, "NVDEC drops a frame, or shows it in another order than the stream gives"),
)

_limits = core.function("decoder_limits", c_int, c_void_p, c_int, c_int, c_void_p, waits=True)
_open = core.function("decoder_open", c_void_p, c_void_p, c_void_p, c_void_p)
_begin = core.function("decoder_begin", c_int, c_void_p, *[c_int] * 5, c_int64, waits=True)
_feed = core.function("decoder_feed", c_int, *[c_void_p] * 4, c_int, c_bool, c_uint64, c_int, waits=True)
_close = core.function("decoder_close", None, c_void_p, waits=True)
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


class VideoLimits(NamedTuple):
    """The coded sizes that the GPU takes for one codec."""

    engines: int
    min_hw: tuple[int, int]
    max_hw: tuple[int, int]

    @property
    def decoders(self) -> int:
        """The number of decoders that keeps every engine busy."""
        return DECODERS_PER_ENGINE * self.engines

    @property
    def sizes(self) -> str:
        return "from {1}x{0} to {3}x{2}".format(*self.min_hw, *self.max_hw)


def video_limits(card: Card, codec: str, extra_bits: int = 0) -> VideoLimits:
    if codec not in CODECS:
        raise NotExact(f"NVDEC is not exact for {codec} video")
    return card.keep(_ask_limits, codec, extra_bits)


def _ask_limits(card: Card, codec: str, extra_bits: int) -> VideoLimits:
    found = (c_int * 5)()
    if error := _limits(card.video_driver(), CODECS[codec], extra_bits, found):
        raise _failed_call("cuvidGetDecoderCaps", error)
    if not found[0]:
        raise NotExact(f"this GPU does not decode {8 + extra_bits}-bit {codec}")
    return VideoLimits(found[0], (found[1], found[2]), (found[3], found[4]))


class _Outcome(ctypes.Structure):
    _fields_ = (("failure", c_int), ("error", c_int), ("failed_call", c_char_p))


class Nvdec:
    """A decoder, for use inside `card.working()`. `owed` counts the wanted frames that were fed and are not yet out."""

    def __init__(self, card: Card) -> None:
        self.format, self.owed = NO_FORMAT, 0
        self._card, self._stream = card, card.new_stream()
        self._handle = _open(card.video_driver(), self._stream.handle, self._stream.event)
        if not self._handle:
            raise MemoryError
        self._outcome = _Outcome.from_address(self._handle)
        self.close = card.when_dropped(self, _close, self._handle)

    def suits(self, other: VideoFormat) -> bool:
        """Returns whether the hardware session, which is slow to start, is likely to serve the other format too."""
        return _session(self.format) == _session(other)

    def begin(self, video_format: VideoFormat, delay: int, first_place: int = 0) -> None:
        """Starts afresh. Decoding `delay` pictures ahead keeps the engine busy while a frame is copied out."""
        self.format, self.owed = video_format, 0
        _begin(self._handle, *_session(video_format), delay, first_place)
        self._raise_failure()

    def feed(self, packets: Sequence[Packet], is_last: bool = False, room: int = 0) -> Pictures | None:
        """Returns the wanted frames that became ready. Their buffer has `room` for at least that many."""
        count, pixels = len(packets), self.format.pixels
        contents = [packet.data for packet in packets]
        sizes, places = array("q", map(len, contents)), array("q", [packet.place for packet in packets])
        self.owed += count - places.count(UNWANTED)
        buffer = self._card.empty(max(self.owed, room), pixels.nbytes) if self.owed else None
        written = _feed(
            self._handle, (c_char_p * count)(*contents), sizes.buffer_info()[0], places.buffer_info()[0], count,
            is_last, 0 if buffer is None else buffer.data_ptr(), self.owed,
        )  # fmt: skip
        self._raise_failure()
        self.owed -= written
        if is_last and self.owed:
            raise Damaged("NVDEC dropped a frame")
        if buffer is None or not written:
            return None
        return Pictures(pixels, buffer if written == len(buffer) else buffer[:written])

    def _raise_failure(self) -> None:
        if (failure := self._outcome.failure) == 1:
            raise _failed_call(self._outcome.failed_call.decode(), self._outcome.error)
        if failure:
            kind, message = FAILURES[failure - 2]
            raise kind(message)


def _session(video_format: VideoFormat) -> tuple[int, ...]:
    return CODECS[video_format.codec], video_format.pixels.layout.extra_bits, *video_format.pixels.stored_hw


def _failed_call(name: str, error: int) -> CardFailure:
    return CardFailure.of(
        MemoryError() if error == CUDA_OUT_OF_MEMORY else f"NVDEC failed: {name} returned CUDA error {error}"
    )


class DecoderCache:
    """Holds as many decoders as fill the engines, and closes the longest idle of the rest. Get it with `card.keep`."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._idle: list[Nvdec] = []
        self._line: deque[object] = deque()
        self._is_starting = False
        self._change = threading.Condition()

    @contextlib.contextmanager
    def borrow(self, entry: Packet, delay: int, first_place: int = 0) -> Iterator[Nvdec]:
        """Lends a decoder that is ready for this packet. Use it inside `card.working()`."""
        decoder = self._wait_for_idle(entry) or self._start(entry, delay)
        try:
            decoder.begin(entry.format, delay, first_place)
            yield decoder
        except CardFailure:
            decoder.close()
            raise
        except BaseException:
            self._put_back(decoder)
            raise
        self._put_back(decoder)

    def release(self) -> None:
        self._close_beyond(0)

    def _wait_for_idle(self, entry: Packet) -> Nvdec | None:
        """Returns an idle decoder that suits the packet, or None when it is the caller's turn to start a new one.

        The driver starts one at a time, and holds several that are asked for at once back until the last is done.
        """

        def suitable() -> list[Nvdec]:
            return [decoder for decoder in self._idle if decoder.suits(entry.format)]

        with self._change:
            self._line.append(ticket := object())
            self._change.wait_for(lambda: self._line[0] is ticket and (suitable() or not self._is_starting))
            self._line.popleft()
            self._change.notify_all()
            if found := suitable():
                self._idle.remove(found[-1])
                return found[-1]
            self._is_starting = True
            return None

    def _start(self, entry: Packet, delay: int) -> Nvdec:
        """Makes a decoder and feeds it one picture, since only that starts its hardware session."""
        try:
            decoder = Nvdec(self._card)
            decoder.begin(entry.format, delay)
            decoder.feed([Packet(entry.data, entry.role, entry.order)])
            return decoder
        finally:
            with self._change:
                self._is_starting = False
                self._change.notify_all()

    def _put_back(self, decoder: Nvdec) -> None:
        with self._change:
            self._idle.append(decoder)
            self._change.notify_all()
        self._close_beyond(video_limits(self._card, decoder.format.codec).decoders)

    def _close_beyond(self, most: int) -> None:
        with self._change:
            surplus = [self._idle.pop(0) for _ in range(len(self._idle) - most)]
        for decoder in surplus:
            decoder.close()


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
