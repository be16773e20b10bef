"""The properties of a video that decide how OpenCV turns its planes into BGR."""

from __future__ import annotations

from typing import NamedTuple

import av

from yolo_dali.errors import Damaged

H264_IDR_SLICE, SLICE_HEADER_BYTES = 5, 128


class ColourTags(NamedTuple):
    """The numbers are FFmpeg's."""

    codec: str
    pixel_format: str
    matrix: int
    range: int
    primaries: int
    transfer: int

    @classmethod
    def of(cls, codec: str, frame: av.VideoFrame) -> ColourTags:
        numbers = (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc)
        return cls(codec, frame.format.name, *map(int, numbers))


def decode_alone(stream: av.VideoStream, key_packet: av.Packet) -> av.VideoFrame:
    """Decodes a key frame, or just its start, in software. Only a frame shows how FFmpeg weighs the tags."""
    context = stream.codec_context
    if not context.is_open:
        context.thread_count, context.options = 1, {"ec": "0"}  # Hiding the missing part of a picture takes time.
    whole = bytes(key_packet)  # Without its flags: an edit list may have it discarded.
    for data in filter(None, (_h264_headers(context, whole), whole)):
        try:
            frames = context.decode(av.Packet(data)) + context.decode(None)
        except av.FFmpegError:
            frames = []
        context.flush_buffers()
        if frames:
            return frames[0]
    raise Damaged("a key frame cannot be decoded")


def _h264_headers(context: av.VideoCodecContext, packet: bytes) -> bytes:
    """The packet up to just after its first slice's header. That gives the tags, and a hundred times as fast in 4K."""
    record = context.extradata or b""
    if context.codec.canonical_name != "h264" or record[:1] != b"\1" or len(record) < 5:
        return b""
    at, length_bytes = 0, (record[4] & 3) + 1
    while (start := at + length_bytes) < len(packet):
        length = int.from_bytes(packet[at:start])
        if packet[start] & 31 == H264_IDR_SLICE:
            head = packet[start : start + min(length, SLICE_HEADER_BYTES)]
            return packet[:at] + len(head).to_bytes(length_bytes) + head
        at = start + length
    return b""
