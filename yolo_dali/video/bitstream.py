"""Reads just enough of each packet to know where decoding can start and when its picture is shown."""

from __future__ import annotations

import ctypes
import enum
import itertools
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple, Protocol

import av

from yolo_dali.device import core
from yolo_dali.render.pictures import Damaged, Interrupted, NotExact


class Role(enum.IntEnum):
    """Mirrored in stream.h."""

    ORDINARY = 0
    RESET = 1  # Nothing after it refers to anything before it.
    OPEN_ENTRY = 2  # Only the leading pictures after it do.
    LEADING = 3  # Decoded after an entry, and shown before it.
    HIDDEN = 4  # Decoded, but not shown.
    ORPHAN = 5  # A leading picture whose references the stream does not hold.


ROLES, ENTRIES = tuple(Role), (Role.RESET, Role.OPEN_ENTRY)

# In the order of stream.h.
REFUSALS = (
    (MemoryError, "there is no memory for a packet"),
    (Damaged, "the codec's configuration record is cut short"),
    (Damaged, "a packet's lengths do not add up"),
    (Damaged, "a header is broken"),
    (NotExact, "a packet does not hold exactly one picture"),
    (NotExact, "the video does not start at a self-contained key frame"),
    (NotExact, "a picture comes without its parameters"),
    (NotExact, "the stream's parameters change between key frames"),
    (NotExact, "the video is interlaced"),
    (NotExact, "the video uses a rare feature of its codec"),
    (NotExact, "the video is spliced at an open GOP"),
    (Interrupted, "a picture refers to one that is not there, as after a cut or a loss"),
    (Interrupted, "a picture comes after its turn to be shown, as after a join"),
)


class Unit(NamedTuple):
    """One coded picture. An entry brings all the headers it needs, and names its format."""

    data: bytes
    role: Role
    order: int  # Rises in display order.
    format_signature: bytes = b""

    @property
    def is_entry(self) -> bool:
        return self.role in ENTRIES


class Framer(Protocol):
    @property
    def reorder_depth(self) -> int:
        """How many pictures FFmpeg holds back now."""

    def frame(self, packet: av.Packet) -> Unit: ...


def framer_for(codec: str, extradata: bytes, reorder_depth: int) -> Framer:
    if codec in ("vp8", "vp9"):
        return Vp8() if codec == "vp8" else Vp9()
    return NalFramer(codec, extradata, reorder_depth)


class _Vpx:
    reorder_depth = 0

    def __init__(self) -> None:
        self._orders = itertools.count()

    def frame(self, packet: av.Packet) -> Unit:
        data = bytes(packet)
        role, signature = self._classify(data)
        return Unit(data, role, next(self._orders), signature)

    def _classify(self, data: bytes) -> tuple[Role, bytes]:
        raise NotImplementedError


class Vp8(_Vpx):
    def _classify(self, data: bytes) -> tuple[Role, bytes]:
        if data[0] & 0b1110:
            raise NotExact("the video uses one of VP8's simplified profiles")
        if not data[0] & 0b10000:
            return Role.HIDDEN, b""
        return (Role.ORDINARY, b"") if data[0] & 1 else (Role.RESET, data[3:10])


class Vp9(_Vpx):
    def _classify(self, data: bytes) -> tuple[Role, bytes]:
        if data[0] >> 6 != 0b10:
            raise Damaged("a VP9 frame header is broken")
        if data[0] & 0b110000:
            raise NotExact("the VP9 video is not 8-bit 4:2:0")
        repeats_a_frame, predicted, shown = (data[0] & bit for bit in (8, 4, 2))
        holds_several = data[-1] >> 5 == 0b110
        if not (repeats_a_frame or shown or holds_several):
            return Role.HIDDEN, b""
        return (Role.ORDINARY, b"") if repeats_a_frame or predicted else (Role.RESET, data[1:9])


class _Found(ctypes.Structure):
    """The `Unit` of stream.h."""

    _fields_ = (
        ("nals", c_void_p), ("nals_size", c_size_t), ("_1", c_size_t),
        ("headers", c_void_p), ("headers_size", c_size_t), ("_2", c_size_t),
        ("sequence", c_void_p), ("sequence_size", c_size_t), ("_3", c_size_t),
        ("order", c_int64), ("role", c_int), ("reorder_depth", c_int),
    )  # fmt: skip


_open = core.function("stream_open", c_void_p, c_bool, c_int)
_configure = core.function("stream_configure", c_int, c_void_p, c_char_p, c_size_t)
_read = core.function("stream_read", c_int, c_void_p, c_void_p, c_size_t)
_close = core.function("stream_close", None, c_void_p)


class NalFramer:
    """H.264 and HEVC. It refuses the first picture whose place the stream does not bear out."""

    def __init__(self, codec: str, extradata: bytes, reorder_depth: int) -> None:
        self._stream = _open(codec == "hevc", reorder_depth)
        if not self._stream:
            raise MemoryError
        weakref.finalize(self, _close, self._stream).atexit = False
        self._found = _Found.from_address(self._stream)
        if refusal := _configure(self._stream, extradata, len(extradata)):
            raise _error(refusal)

    @property
    def reorder_depth(self) -> int:
        return self._found.reorder_depth

    def frame(self, packet: av.Packet) -> Unit:
        if refusal := _read(self._stream, packet.buffer_ptr, packet.size):
            raise _error(refusal)
        found = self._found
        data, role = ctypes.string_at(found.nals, found.nals_size), ROLES[found.role]
        if role not in ENTRIES:
            return Unit(data, role, found.order)
        headers = ctypes.string_at(found.headers, found.headers_size)
        return Unit(headers + data, role, found.order, ctypes.string_at(found.sequence, found.sequence_size))


def _error(refusal: int) -> Exception:
    kind, message = REFUSALS[refusal - 1]
    return kind(message)
