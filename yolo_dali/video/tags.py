"""The properties of a video that decide how OpenCV turns its planes into BGR."""

from __future__ import annotations

from typing import NamedTuple

import av

from yolo_dali.render.pictures import Damaged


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
    """Decodes one key frame in software. Only a frame shows how FFmpeg weighs container and codec tags."""
    context = stream.codec_context
    packet = av.Packet(bytes(key_packet))  # Without its flags: an edit list may have it discarded.
    if not context.is_open:
        context.thread_count = 1
    try:
        frames = context.decode(packet) + context.decode(None)
    except av.FFmpegError:
        frames = []
    context.flush_buffers()
    if not frames:
        raise Damaged("a key frame cannot be decoded")
    return frames[0]
