"""The times in MPEG-4's picture headers. FFmpeg drops a B-picture whose time is not between its neighbours'."""

from __future__ import annotations

import re

from yolo_dali.runtime.errors import Damaged, Interrupted

VOP, GROUP_OF_VOPS, LAYER = b"\0\0\1\xb6", b"\0\0\1\xb3", re.compile(b"\0\0\1[\x20-\x2f]")
HEADER_BYTES, EXTENDED_ASPECT, BUFFER_MODEL_BITS = 24, 15, 79
MAX_GAP_TICKS = 2**16 - 1  # FFmpeg keeps the gaps in 16 bits.


class VopTimes:
    """It sees the dropped frames in the GOPs that are never decoded."""

    def __init__(self, extradata: bytes) -> None:
        self._ticks_per_second = _ticks_per_second(extradata)
        self._second = self._earlier_second = self._anchor = self._earlier_anchor = 0

    def follow(self, data: bytes, is_between: bool) -> None:
        """Call it for every packet, in decode order."""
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
    """Zeros follow the end."""

    def __init__(self, data: bytes, start: int) -> None:
        self._value = int.from_bytes(data[start : start + HEADER_BYTES].ljust(HEADER_BYTES, b"\0"), "big")
        self._left = 8 * HEADER_BYTES

    def take(self, count: int) -> int:
        self._left -= count
        return self._value >> self._left & (2**count - 1) if self._left >= 0 else 0


def _ticks_per_second(headers: bytes) -> int:
    """From the video object layer's header (ISO 14496-2, 6.2.3), or 0 if there is none of a rectangular picture."""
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
