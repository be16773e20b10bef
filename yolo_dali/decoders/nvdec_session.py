"""NVDEC's decoders, through the core's nvdec.c. Each is slow to start, so the idle ones are kept for reuse."""

import contextlib
import ctypes
import threading
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_uint64, c_void_p
from typing import NamedTuple

from yolo_dali.device.card import Card
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime import core
from yolo_dali.runtime.errors import CardFailure, Damaged, NotExact
from yolo_dali.video.bitstream import INTERLACED
from yolo_dali.video.packet import NO_FORMAT, UNWANTED, Packet, VideoFormat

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
