"""The order of MPEG-1, MPEG-2 and MPEG-4 pictures: B-pictures are shown before the other picture that precedes them."""

from __future__ import annotations

import re

import av

from yolo_dali.runtime.errors import Damaged, Interrupted, NotExact
from yolo_dali.video.packet import Packet, Role
from yolo_dali.video.vop_times import GROUP_OF_VOPS, VOP, VopTimes

CODECS = ("mpeg1video", "mpeg2video", "mpeg4")
PICTURE, GROUP = b"\0\0\1\0", b"\0\0\1\xb8"
ORDERS_PER_ANCHOR = 2**32
MAX_UNCODED_BYTES = 8  # An MPEG-4 picture that only stands in for a dropped one, and gives no frame.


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
        """Only there can a fresh decoder begin. The headers also name the encoder, whose faults FFmpeg makes up for."""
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
