"""The order of MPEG-1, MPEG-2 and MPEG-4 pictures: B-pictures are shown before the other picture that precedes them."""

from __future__ import annotations

import re

import av

from yolo_dali.runtime.errors import Damaged, Interrupted, NotExact
from yolo_dali.video.packet import Packet, Role

CODECS = ("mpeg1video", "mpeg2video", "mpeg4")
PICTURE, GROUP = b"\0\0\1\0", b"\0\0\1\xb8"
ORDERS_PER_ANCHOR = 2**32
MAX_UNCODED_BYTES = 8  # An MPEG-4 picture that only stands in for a dropped one, and gives no frame.
VOP, GROUP_OF_VOPS, LAYER = b"\0\0\1\xb6", b"\0\0\1\xb3", re.compile(b"\0\0\1[\x20-\x2f]")
HEADER_BYTES, EXTENDED_ASPECT, BUFFER_MODEL_BITS = 24, 15, 79
MAX_GAP_TICKS = 2**16 - 1  # FFmpeg keeps the gaps in 16 bits.


class MpegFramer:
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
        """A fresh decoder needs the first packet's headers, which name the encoder whose faults FFmpeg mends."""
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
