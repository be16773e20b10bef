"""Turns BGR pictures into packets that MP4 can hold."""

import io
import weakref
from collections import deque
from collections.abc import Sequence
from fractions import Fraction
from typing import cast

import av
import cv2
import numpy as np

from yolo_dali.render.letterbox import letterbox

DEFAULT_CODEC = "libx264"
# Encoders see numbered frames at this rate, and the packets get their true times afterwards. So no encoder's clock is
# too coarse, and neither a stride nor an outage changes the quality.
NOMINAL_RATE = 30
KEY_FRAME_INTERVAL = 64
BITS_PER_PIXEL = 0.2  # Where an encoder has no constant quality, its default rate suits only tiny pictures.
PROBE_HW = (256, 256)  # Hardware encoders refuse pictures that are much smaller.
BT709, BT601, LIMITED = 1, 6, 1
SQUARE = Fraction(1)
BLACK = (0, 0, 0)
# This is BT.601 in limited range. The unused third row makes cv2.transform take its vectorised path.
BGR_TO_UV = np.array([[0.4392, -0.2910, -0.1482, 128], [-0.0714, -0.3678, 0.4392, 128], [0, 0, 0, 0]], np.float32)
OPTIONS = {
    # A constant quantiser needs no analysis of each frame, which saves a quarter of the time.
    "libx264": {"preset": "ultrafast", "qp": "23", "x264-params": "stitchable=1:deblock=1:sliced-threads=1"},
    "libx265": {"x265-params": "log-level=none"},
    "mjpeg": {"strict": "unofficial"},  # This allows limited range.
}
# Frames that an encoder holds back are lost in a kill.
LIVE_OPTIONS = {
    "libx264": {"tune": "zerolatency"},
    "libx265": {"tune": "zerolatency"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0"},
}


def require_encoder(codec: str, videos: int = 1) -> None:
    """Raises ValueError unless `codec` can write so many MP4 videos at once. A GPU limits its encoders' number."""
    try:
        kind = av.Codec(codec, "w").type
    except ValueError:
        raise ValueError(f"PyAV's FFmpeg has no encoder named {codec!r}") from None
    if kind != "video":
        raise ValueError(f"{codec!r} encodes {kind}, not video")
    opened: list[Encoder] = []
    try:
        while codec != DEFAULT_CODEC and len(opened) < videos:
            opened.append(Encoder(codec, PROBE_HW, is_live=False))
    except ValueError:
        if not opened:
            raise
        raise ValueError(
            f"the encoder {codec!r} makes only {len(opened)} videos at once here, and each of the {videos} cameras "
            f"needs its own; {DEFAULT_CODEC} has no such limit"
        ) from None


def is_hardware(codec: str) -> bool:
    return bool(av.Codec(codec, "w").capabilities & av.codec.Capabilities.hardware)


class EncoderRefusal(ValueError):
    """The encoder cannot make video of this size, or has no session free."""


class Encoder:
    """One thread at a time may feed it, while another takes its `packets`."""

    def __init__(
        self, codec: str, size_hw: Sequence[int], is_live: bool, pixel_aspect: Fraction = SQUARE, threads: int = 1
    ) -> None:
        self.packets: deque[av.Packet] = deque()
        self._size_hw = tuple(size_hw)
        height, width = (side + side % 2 for side in size_hw)
        options = OPTIONS.get(codec, {}) | (LIVE_OPTIONS.get(codec, {}) if is_live else {})
        options |= {"threads": str(threads)} if codec == DEFAULT_CODEC else {}
        # Only a container's stream can be the template for the file's, with all the headers and tags.
        scratch = av.open(io.BytesIO(), "w", format="mp4")
        weakref.finalize(self, scratch.close).atexit = False  # Closing it frees the stream.
        try:
            stream = scratch.add_stream(codec, NOMINAL_RATE, options, width=width, height=height)
        except ValueError:
            raise ValueError(f"MP4 cannot hold video from the encoder {codec!r}") from None
        self.stream = cast(av.VideoStream, stream)
        _configure(self.stream.codec_context)
        if pixel_aspect != SQUARE:
            self.stream.codec_context.sample_aspect_ratio = pixel_aspect
        try:
            scratch.start_encoding()
        except av.FFmpegError as error:
            raise EncoderRefusal(
                f"the encoder {codec!r} cannot make {width}x{height} MP4 video here: {error.strerror}"
            ) from None

    def encode(self, number: int, picture: np.ndarray) -> None:
        """Encodes a picture. Its packet carries the frame's number in place of a time."""
        frame = av.VideoFrame.from_numpy_buffer(_to_i420(self._fitted(picture)), "yuv420p")
        frame.pts = number
        self.packets.extend(self.stream.codec_context.encode(frame))

    def flush(self) -> None:
        self.packets.extend(self.stream.codec_context.encode(None))

    def _fitted(self, picture: np.ndarray) -> np.ndarray:
        if picture.shape[:2] != self._size_hw:
            picture = letterbox(picture, self._size_hw, BLACK, auto=False)[0]
        bottom, right = (side % 2 for side in self._size_hw)
        return cv2.copyMakeBorder(picture, 0, bottom, 0, right, cv2.BORDER_REPLICATE) if bottom or right else picture


def _to_i420(picture: np.ndarray) -> np.ndarray:
    """Converts BGR to I420 with averaged chroma. cv2.cvtColor alone would lose up to 2 dB, and FFmpeg is slower."""
    height, width = picture.shape[:2]
    planes = cast(np.ndarray, cv2.cvtColor(picture, cv2.COLOR_BGR2YUV_I420))
    halved = cv2.resize(picture, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    u, v = planes[height:].reshape(2, height // 2, width // 2)
    cv2.mixChannels([cv2.transform(halved, BGR_TO_UV)], [u, v], [0, 0, 1, 1])
    return planes


def _configure(context: av.VideoCodecContext) -> None:
    context.gop_size = KEY_FRAME_INTERVAL
    context.max_b_frames = 0  # A fragment that ends among them loses frames, and can cut the finished video short.
    formats = list(context.codec.video_formats or [])
    if formats and all(offered.name != "yuv420p" for offered in formats):
        context.pix_fmt = formats[0].name
    context.color_primaries = context.color_trc = BT709
    if not (context.format and context.format.is_rgb):
        context.colorspace, context.color_range = BT601, LIMITED  # `_to_i420` makes such planes.
    if context.name != DEFAULT_CODEC and all(option.name != "crf" for option in context.supported_options.private):
        context.bit_rate = round(BITS_PER_PIXEL * context.width * context.height * NOMINAL_RATE)
        context.bit_rate_tolerance = context.bit_rate
