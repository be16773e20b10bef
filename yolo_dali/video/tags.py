"""The properties of a video that decide how OpenCV turns its planes into BGR."""

from fractions import Fraction
from typing import NamedTuple, Self

import av
import av.filter
import numpy as np

from yolo_dali.render.pictures import CENTRED, Layout, Siting
from yolo_dali.runtime.errors import Damaged

SLICE_HEADER_BYTES = 512  # HEVC's lists where each row of blocks begins.
# Where the codec's record has the size of a unit's length, and how to tell a key frame's slice by its first byte.
UNITS = {"h264": (4, 0x1F, {5}), "hevc": (21, 0x7E, range(16 << 1, 22 << 1))}
TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")  # As PyAV names them.
LAYOUTS = {"yuv420p": Layout.NV12, "yuvj420p": Layout.NV12, "yuv420p10le": Layout.P010}
# These make a small picture whose U rises downwards and whose V rises to the right.
RAMP_FILTERS = (
    ("crop", "2:2:0:0"),
    ("setparams", "colorspace=bt709:color_primaries=bt709:color_trc=bt709"),  # swscale refuses some others.
    ("pad", "16:16"),
    ("geq", "lum=0:cb=64*Y:cr=64*X"),
    ("buffersink",),
)


class ColourTags(NamedTuple):
    """How a frame's colours are tagged, in FFmpeg's names and numbers."""

    codec: str
    pixel_format: str
    matrix: int
    range: int
    primaries: int
    transfer: int
    siting: Siting = CENTRED  # It counts only with 10 bits.

    @classmethod
    def of(cls, codec: str, frame: av.VideoFrame) -> Self:
        matrix, span, primaries, transfer = (int(getattr(frame, tag)) for tag in TAGS)
        siting = _siting(frame) if LAYOUTS.get(frame.format.name) is Layout.P010 else CENTRED
        return cls(codec, frame.format.name, matrix, span, primaries, transfer, siting)


def _siting(frame: av.VideoFrame) -> Siting:
    """Finds the chroma siting, which PyAV does not show, from how far FFmpeg moves two ramps as it upsamples them."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    graph.link_nodes(source, *(graph.add(*step) for step in RAMP_FILTERS)).vpush(frame)
    _, *chroma = graph.vpull().reformat(format="yuv444p10le", interpolation="BILINEAR", threads=1).planes
    return Siting(*(round((256 - int(samples_of(plane)[8, 8])) / 16) for plane in chroma))


def samples_of(plane: av.video.plane.VideoPlane, sample: type = np.uint16) -> np.ndarray:
    return np.frombuffer(bytes(plane), sample).reshape(plane.height, -1)[:, : plane.width]


def padded_packet(data: bytes) -> av.Packet:
    """Copies data into a packet with room after it. FFmpeg reads a little past the end of `av.Packet(data)`."""
    packet = av.Packet(len(data))
    packet.update(data)
    return packet


def decode_alone(stream: av.VideoStream, key_packet: av.Packet) -> av.VideoFrame:
    """Decodes a key frame, or just its start, in software. Only a frame shows how FFmpeg weighs the tags."""
    context = stream.codec_context
    if not context.is_open:
        context.thread_count, context.options = 1, {"ec": "0"}  # Hiding the missing part of a picture takes time.
    whole = bytes(key_packet)  # This drops the flags, by which an edit list may have it discarded.
    for data in filter(None, (_headers(context, whole), whole)):
        try:
            frames = context.decode(padded_packet(data)) + context.decode(None)
        except av.FFmpegError:
            frames = []
        context.flush_buffers()
        if frames:
            return frames[0]
    raise Damaged("a key frame cannot be decoded")


def _headers(context: av.VideoCodecContext, packet: bytes) -> bytes:
    """Cuts a packet off after its first slice's header. That part gives the same tags, many times as fast."""
    record = context.extradata or b""
    size_at, type_bits, key_slices = UNITS.get(context.codec.canonical_name, (len(record), 0, ()))
    if record[:1] != b"\1" or len(record) <= size_at:
        return b""
    at, length_bytes = 0, (record[size_at] & 3) + 1
    while (start := at + length_bytes) < len(packet):
        length = int.from_bytes(packet[at:start])
        if packet[start] & type_bits in key_slices:
            head = packet[start : start + min(length, SLICE_HEADER_BYTES)]
            return packet[:at] + len(head).to_bytes(length_bytes) + head
        at = start + length
    return b""
