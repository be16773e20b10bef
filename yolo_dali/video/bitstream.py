"""Reads just enough of each packet to know where decoding can start and when its picture is shown."""

import ctypes
import itertools
import re
import weakref
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Protocol

import av

from yolo_dali.runtime import core
from yolo_dali.runtime.errors import Damaged, Interrupted, NotExact, Retouched
from yolo_dali.video.packet import Packet, Role

ROLES = tuple(Role)
INTERLACED = "the video is interlaced"
HDR_PLUS = "the video has HDR10+ metadata, by which OpenCV maps each frame's colours anew"

# These are in the order of `Refusal` in stream.h.
REFUSALS = (
    (MemoryError, "there is no memory for a packet"),
    (Damaged, "the codec's configuration record is cut short"),
    (Damaged, "a packet's lengths do not add up"),
    (Damaged, "a header is broken"),
    (NotExact, "a packet does not hold exactly one picture"),
    (NotExact, "the video does not start at a self-contained key frame"),
    (NotExact, "a picture comes without its parameters"),
    (NotExact, "the stream's parameters change between key frames"),
    (Retouched, INTERLACED),
    (NotExact, "the video uses a rare feature of its codec"),
    (NotExact, "the video is spliced at an open GOP"),
    (Interrupted, "a picture refers to one that is not there, as after a cut or a loss"),
    (Interrupted, "a picture comes after its turn to be shown, as after a join"),
    (Retouched, "the video has film grain, which NVDEC does not add"),
    (Retouched, "the video has an LCEVC enhancement, which NVDEC does not add"),
    (Retouched, "the video is from an early x264, whose faults FFmpeg makes up for"),
    (Retouched, "the stream has a rotation of its own, beside its container's"),
    (NotExact, "the colour tags change within the stream"),
    (NotExact, "the HDR mastering display changes within the stream"),
    (Retouched, HDR_PLUS),
)
MPEG_CODECS = ("mpeg1video", "mpeg2video", "mpeg4")
PICTURE, GROUP = b"\0\0\1\0", b"\0\0\1\xb8"
ORDERS_PER_ANCHOR = 2**32
MAX_UNCODED_BYTES = 8  # An MPEG-4 picture that only stands in for a dropped one, and gives no frame.
VOP, GROUP_OF_VOPS, LAYER = b"\0\0\1\xb6", b"\0\0\1\xb3", re.compile(b"\0\0\1[\x20-\x2f]")
HEADER_BYTES, EXTENDED_ASPECT, BUFFER_MODEL_BITS = 24, 15, 79
MAX_GAP_TICKS = 2**16 - 1  # FFmpeg keeps the gaps in 16 bits.


class Framer(Protocol):
    def frame(self, coded: av.Packet) -> Packet: ...


def framer_for(codec: str, extradata: bytes, reorder_depth: int, is_for_ffmpeg: bool = False) -> Framer:
    if codec in ("vp8", "vp9"):
        return Vp8(is_for_ffmpeg) if codec == "vp8" else Vp9(is_for_ffmpeg)
    return NalFramer(codec, extradata, reorder_depth, is_for_ffmpeg)


class PassingFramer:
    """Hands a camera's packets to FFmpeg unread, since their frames are not numbered ahead."""

    def frame(self, coded: av.Packet) -> Packet:
        return Packet(b"", Role.ORDINARY, 0, signature=b"any", coded=coded)


class PlainFramer:
    """Numbers frames in their packets' order, which is right only where each packet shows its frame at once."""

    def __init__(self, is_for_ffmpeg: bool = False) -> None:
        self._orders, self._is_for_ffmpeg = itertools.count(), is_for_ffmpeg

    def frame(self, coded: av.Packet) -> Packet:
        data = bytes(coded)
        role, signature = self._classify(coded, data)
        return Packet(data, role, next(self._orders), signature=signature)

    def _classify(self, coded: av.Packet, data: bytes) -> tuple[Role, bytes]:
        """Returns the packet's role and signature. By default, the container's mark of a key frame decides."""
        return (Role.RESET, b"key") if coded.is_keyframe else (Role.ORDINARY, b"")


class Vp8(PlainFramer):
    def _classify(self, coded: av.Packet, data: bytes) -> tuple[Role, bytes]:
        if data[0] & 0b1110 and not self._is_for_ffmpeg:
            raise NotExact("the video uses one of VP8's simplified profiles")
        if not data[0] & 0b10000:
            return Role.HIDDEN, b""
        if data[0] & 1:
            return Role.ORDINARY, b""
        return Role.RESET, data[3:10] + bytes(byte >> 6 for byte in data[10:11])  # Those bits give the range.


class Vp9(PlainFramer):
    def _classify(self, coded: av.Packet, data: bytes) -> tuple[Role, bytes]:
        if data[0] >> 6 != 0b10:
            raise Damaged("a VP9 frame header is broken")
        if data[0] & 0b100000 and not self._is_for_ffmpeg:  # Profiles 1 and 3
            raise NotExact("the VP9 video is not 4:2:0")
        flags = data[0] << (data[0] >> 4 == 0b1011)  # Profile 3 has a reserved bit before them.
        repeats_a_frame, predicted, shown = (flags & bit for bit in (8, 4, 2))
        holds_several = data[-1] >> 5 == 0b110
        if not (repeats_a_frame or shown or holds_several):
            return Role.HIDDEN, b""
        return (Role.ORDINARY, b"") if repeats_a_frame or predicted else (Role.RESET, data[1:9])


class _Found(ctypes.Structure):
    """Mirrors the `Unit` of stream.h."""

    _fields_ = (
        ("nals", POINTER(c_char)), ("nals_size", c_size_t), ("_1", c_size_t),
        ("headers", POINTER(c_char)), ("headers_size", c_size_t), ("_2", c_size_t),
        ("sequence", POINTER(c_char)), ("sequence_size", c_size_t), ("_3", c_size_t),
        ("order", c_int64), ("role", c_int), ("reorder_depth", c_int),
    )  # fmt: skip


_open = core.function("stream_open", c_void_p, c_bool, c_bool, c_int)
_configure = core.function("stream_configure", c_int, c_void_p, c_char_p, c_size_t)
_read = core.function("stream_read", c_int, c_void_p, c_void_p, c_size_t)
_close = core.function("stream_close", None, c_void_p)


class NalFramer:
    """Follows H.264 or HEVC, and refuses the first picture whose place in the order its headers do not bear out."""

    def __init__(self, codec: str, extradata: bytes, reorder_depth: int, is_for_ffmpeg: bool) -> None:
        self._stream = _open(codec == "hevc", is_for_ffmpeg, reorder_depth)
        if not self._stream:
            raise MemoryError
        weakref.finalize(self, _close, self._stream).atexit = False
        self._found = _Found.from_address(self._stream)
        if refusal := _configure(self._stream, extradata, len(extradata)):
            raise _error(refusal)

    def frame(self, coded: av.Packet) -> Packet:
        if refusal := _read(self._stream, coded.buffer_ptr, coded.size):
            raise _error(refusal)
        found = self._found
        packet = Packet(found.nals[: found.nals_size], ROLES[found.role], found.order, found.reorder_depth)
        if found.headers_size:
            packet.data = found.headers[: found.headers_size] + packet.data
            packet.signature = found.sequence[: found.sequence_size]
        return packet


def _error(refusal: int) -> Exception:
    kind, message = REFUSALS[refusal - 1]
    return kind(message)


class MpegFramer:
    """Orders MPEG-1, -2 and -4 pictures: B-pictures are shown before the other picture that precedes them."""

    def __init__(self, codec: str, extradata: bytes, reorder_depth: int) -> None:
        self._is_mpeg4, self._reorder_depth = codec == "mpeg4", reorder_depth
        self._end_of_headers = re.compile(b"|".join([VOP, GROUP_OF_VOPS] if self._is_mpeg4 else [PICTURE, GROUP]))
        self._anchors = self._followers = 0
        self._first_headers: bytes | None = None
        self._is_after_key = False
        self._times = VopTimes(extradata) if self._is_mpeg4 and reorder_depth else None

    def frame(self, coded: av.Packet) -> Packet:
        kind = self._kind(data := bytes(coded))
        if self._times:
            self._times.follow(data, is_between=kind == "B")
        if kind == "B":
            if self._anchors < 2 or not self._reorder_depth:
                raise Interrupted("a picture refers to one that is not there, as after a cut or a loss")
            self._followers += 1
            role = Role.LEADING if self._is_after_key else Role.ORDINARY
            return Packet(data, role, (self._anchors - 1) * ORDERS_PER_ANCHOR + self._followers, self._reorder_depth)
        self._is_after_key = kind == "I" and self._starts_as_the_first(data)
        self._anchors, self._followers = self._anchors + 1, 0
        role, signature = (Role.OPEN_ENTRY, b"key") if self._is_after_key else (Role.ORDINARY, b"")
        return Packet(data, role, self._anchors * ORDERS_PER_ANCHOR, self._reorder_depth, signature)

    def _starts_as_the_first(self, data: bytes) -> bool:
        """Tells whether a key frame has the first packet's headers, by which FFmpeg mends an encoder's faults."""
        headers = self._end_of_headers.split(data, 1)[0]
        self._first_headers = headers if self._first_headers is None else self._first_headers
        if self._is_mpeg4 and headers and headers != self._first_headers:  # FFmpeg may then drop or repeat a frame.
            raise Interrupted("the stream's headers change, as after a join")
        return headers == self._first_headers

    def _kind(self, data: bytes) -> str:
        start_code = VOP if self._is_mpeg4 else PICTURE
        if not 0 <= (at := data.find(start_code)) < len(data) - 5:
            raise Damaged("a packet holds no picture")
        if not self._is_mpeg4:
            return "?IPB????"[data[at + 5] >> 3 & 7]
        if len(data) - at <= MAX_UNCODED_BYTES or data.find(VOP, at + 4) >= 0:
            raise NotExact("a packet does not hold exactly one picture")
        return "IPBS"[data[at + 4] >> 6]


class VopTimes:
    """Refuses an MPEG-4 B-picture whose time is not between its neighbours', since FFmpeg would drop that frame."""

    def __init__(self, extradata: bytes) -> None:
        self._ticks_per_second = _ticks_per_second(extradata)
        self._second = self._earlier_second = self._anchor = self._earlier_anchor = 0

    def follow(self, data: bytes, is_between: bool) -> None:
        """Checks a packet's time. It must see every packet, in decode order."""
        start = data.find(VOP)
        rate = self._ticks_per_second = _ticks_per_second(data[:start]) or self._ticks_per_second
        if (group := data.find(GROUP_OF_VOPS, 0, start)) >= 0:
            bits = _Bits(data, group + 4)
            hours, minutes, _, seconds = (bits.take(count) for count in (5, 6, 1, 6))
            self._second = 3600 * hours + 60 * minutes + seconds
        bits, seconds = _Bits(data, start + 4), 0
        bits.take(2)
        while bits.take(1):
            seconds += 1
        marker, ticks = bits.take(1), bits.take(max((rate - 1).bit_length(), 1))
        if not (rate and marker and bits.take(1)):
            raise Damaged("a picture's time cannot be read")
        if not is_between:
            self._earlier_second, self._second = self._second, self._second + seconds
            self._earlier_anchor, self._anchor = self._anchor, self._second * rate + ticks
            return
        time = (self._earlier_second + seconds) * rate + ticks
        if not self._earlier_anchor < time < self._anchor <= self._earlier_anchor + MAX_GAP_TICKS:
            raise Interrupted("a picture's time is out of order, as after a cut or a loss")


class _Bits:
    """Reads the fields of a header. Bits past its end read as zeros."""

    def __init__(self, data: bytes, start: int) -> None:
        self._value = int.from_bytes(data[start : start + HEADER_BYTES].ljust(HEADER_BYTES, b"\0"), "big")
        self._left = 8 * HEADER_BYTES

    def take(self, count: int) -> int:
        self._left -= count
        return self._value >> self._left & (2**count - 1) if self._left >= 0 else 0


def _ticks_per_second(headers: bytes) -> int:
    """Reads the clock's rate from a rectangular video object layer (ISO 14496-2, 6.2.3). Returns 0 without one."""
    if not (layer := LAYER.search(headers)):
        return 0
    bits = _Bits(headers, layer.end())
    bits.take(9)
    bits.take(7 * bits.take(1))
    bits.take(16 * (bits.take(4) == EXTENDED_ASPECT))
    if bits.take(1):
        bits.take(3)
        bits.take(BUFFER_MODEL_BITS * bits.take(1))
    shape, _, rate = bits.take(2), bits.take(1), bits.take(16)
    return 0 if shape else rate
