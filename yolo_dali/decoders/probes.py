"""Finds out how the installed OpenCV treats a kind of video, by giving it a tiny one.

Its version number is not enough: builds of one version differ.
"""

from __future__ import annotations

import io
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any, cast

import av
import cv2
import numpy as np
import torch

from yolo_dali.device.card import Card
from yolo_dali.render.draw import draws_the_same
from yolo_dali.render.pictures import CENTRED, Conversion, Layout, Orientation, PixelFormat, Pixels, Siting
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.once import once
from yolo_dali.video.capture import open_capture
from yolo_dali.video.tags import LAYOUTS, ColourTags, padded_packet, samples_of

ENCODERS = {
    "h264": ("libx264", {"preset": "ultrafast"}),
    # With B-frames allowed, x265 gives a lone frame a random timestamp.
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:bframes=0"}),
    "vp8": ("libvpx", {"deadline": "realtime"}),
    "vp9": ("libvpx-vp9", {"deadline": "realtime"}),
    "mpeg2": ("mpeg2video", {}),  # FFmpeg's own, for the probes in which the codec plays no part.
}
COPIES = 48  # Under `fflags;nobuffer`, OpenCV loses the frames that FFmpeg studies while it opens a clip.

# swscale's limited-range gains in 16.16 fixed point: V to red, U to blue, U to green, V to green.
MATRICES = {
    "BT.601": (104597, 132201, -25675, -53279),
    "BT.709": (117489, 138438, -13975, -34925),
    "BT.2020": (110013, 140363, -12277, -42626),
    "FCC": (104448, 132798, -24759, -53109),
    "SMPTE 240M": (117579, 136230, -16907, -35559),
}
# FFmpeg's names.
SITINGS = {
    CENTRED: "center", (1, 0): "left", (0, 0): "topleft", (0, 1): "top", (2, 0): "bottomleft", (2, 1): "bottom",
}  # fmt: skip
# With 10 bits, old builds go wrong wherever the coded size is padded.
TRIAL_HW = {Layout.NV12: (64, 64), Layout.P010: (70, 76)}


def conversions(siting: Siting) -> Iterator[tuple[str, Conversion]]:
    for (name, limited), heeded in itertools.product(MATRICES.items(), dict.fromkeys([siting, CENTRED])):
        yield f"{name}, limited range", Conversion(16, 65536 * 255 // 219, *limited, *heeded)
        yield f"{name}, full range", Conversion(0, 65536, *(int(gain * 224 / 255) for gain in limited), *heeded)


def conversion_for(card: Card, tags: ColourTags) -> tuple[str, Conversion] | None:
    """The one with which the kernel equals OpenCV, if any does, and its name. Ask through `card.keep`."""
    layout = LAYOUTS[tags.pixel_format]
    if layout.extra_bits:
        tags = tags._replace(codec="hevc")  # PyAV's libvpx is built for 8 bits alone.
        # A PyAV that lost the siting would report the centre for every video.
        if tags.siting == CENTRED and not conversion_for(card, tags._replace(siting=Siting(0, 0))):
            return None
    frame = noise_frame(tags.pixel_format, size_hw := TRIAL_HW[layout])
    settings = dict(zip(("colorspace", "color_range", "color_primaries", "color_trc"), tags[2:6], strict=True))
    options = {"chroma_sample_location": SITINGS[tags.siting]} if layout.extra_bits else {}
    try:
        clip = encode_clip(frame, tags.codec, "matroska", settings, 0, **options)
        with av.open(io.BytesIO(clip), "r") as container:
            decoded = next(container.decode(video=0))
    except av.FFmpegError:
        return None
    shown = shown_by_opencv(clip)
    if shown is None or ColourTags.of(tags.codec, decoded) != tags:
        return None
    with card.working():
        planes = card.upload(torch.from_numpy(as_from_nvdec(decoded)))
        for name, conversion in conversions(tags.siting):
            if draws_the_same(card, planes, PixelFormat(layout, size_hw, conversion=conversion), shown):
                return name, conversion
    return None


def noise_frame(pixel_format: str, size_hw: tuple[int, int]) -> av.VideoFrame:
    frame, rng = av.VideoFrame(size_hw[1], size_hw[0], pixel_format), np.random.default_rng(0)
    for plane in frame.planes:
        pairs = np.frombuffer(rng.bytes(plane.buffer_size), np.uint16)
        plane.update((pairs >> 6 if LAYOUTS[pixel_format].extra_bits else pairs).tobytes())
    return frame


def as_from_nvdec(frame: av.VideoFrame) -> Pixels:
    """The bytes of each row of a 4:2:0 frame: luma's, and then those of U and V in turns."""
    sample, shift = (np.uint8, 0) if LAYOUTS[frame.format.name] is Layout.NV12 else (np.uint16, 6)
    y, u, v = (samples_of(plane, sample) for plane in frame.planes)
    return (np.concatenate([y, np.dstack([u, v]).reshape(len(u), -1)]) << shift).view(np.uint8)


@once
def orientation_for(clockwise_degrees: int) -> Orientation:
    """What OpenCV does to a video for which it reports this rotation."""
    if not clockwise_degrees:
        return Orientation.UPRIGHT
    frame = av.VideoFrame.from_ndarray(Orientation.marker(), format="bgr24").reformat(format="yuv420p", threads=1)
    shown = shown_by_opencv(encode_clip(frame, "mpeg2", "mp4", {}, clockwise_degrees))
    return Orientation.UPRIGHT if shown is None else Orientation.of_marker(shown)


def opencv_version() -> tuple[int, ...]:
    return tuple(map(int, cv2.__version__.split(".")[:2]))


def may_garble_interlaced() -> bool:
    """Only these versions can. Their probe waits for an interlaced frame, since a failure prints an error."""
    return (4, 13) <= opencv_version() <= (5, 0)


@once
def garbles_interlaced() -> bool | None:
    """None if there is no way to find out."""
    frame = av.VideoFrame.from_ndarray(np.full((96, 64), 128, np.uint8), format="yuv420p")
    try:
        shown = shown_by_opencv(encode_clip(frame, "mpeg2", "mp4", {"flags": av.codec.context.Flags.interlaced_dct}))
    except NotExact:
        return None
    return shown is None or bool(np.abs(shown.astype(int) - 130).max() > 8)


def missing_encoder(codec: str) -> str:
    """Why this codec cannot be probed, or nothing."""
    encoder = ENCODERS[codec][0]
    if encoder in av.codecs_available:
        return ""
    return f"PyAV has no {encoder} encoder to probe OpenCV with (its wheel on PyPI has one)"


def encode_clip(
    frame: av.VideoFrame,
    codec: str,
    container_format: str,
    settings: dict[str, Any],
    clockwise_degrees: int = 0,
    **more_options: str,
) -> bytes:
    if reason := missing_encoder(codec):
        raise NotExact(reason)
    encoder, options = ENCODERS[codec]
    clip = io.BytesIO()
    with av.open(clip, "w", format=container_format) as container:
        stream = cast(av.VideoStream, container.add_stream(encoder, 30, options | more_options))
        shape = {"width": frame.width, "height": frame.height, "pix_fmt": frame.format.name}
        for name, value in {"thread_count": 1, **shape, **settings}.items():
            setattr(stream.codec_context, name, value)
        if clockwise_degrees:
            stream.set_display_rotation(-clockwise_degrees)
        (coded,) = stream.encode(frame) + stream.encode(None)
        for number in range(COPIES):
            packet = padded_packet(bytes(coded))
            packet.stream, packet.time_base, packet.is_keyframe = stream, coded.time_base, True
            packet.pts = packet.dts = number
            container.mux(packet)
    return clip.getvalue()


def read_with_opencv(clip: bytes, most: int) -> list[Pixels]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(clip)
        file.flush()
        capture = open_capture(file.name, threads=1)
        return [image for _ in range(most) if (image := capture.read()[1]) is not None]


def shown_by_opencv(clip: bytes) -> Pixels | None:
    return next(iter(read_with_opencv(clip, 1)), None)
