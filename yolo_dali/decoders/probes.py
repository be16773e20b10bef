"""Finds out how the installed OpenCV treats a kind of video, and where our kernel and PyAV do the same.

Each probe is a tiny clip. A version number is not enough: builds of one version differ, and PyAV has its own FFmpeg.
"""

import contextlib
import dataclasses
import io
import itertools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, cast

import av
import cv2
import numpy as np
import torch
from av.video.reformatter import VideoReformatter

from yolo_dali.device.card import Card
from yolo_dali.render.draw import draws_the_same
from yolo_dali.render.pictures import CENTRED, Conversion, Layout, Orientation, PixelFormat, Siting
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.forks import once
from yolo_dali.video.capture import open_capture
from yolo_dali.video.tags import LAYOUTS, TAGS, ColourTags, padded_packet, samples_of

ENCODERS = {
    "h264": ("libx264", {"preset": "ultrafast"}),
    # With B-frames allowed, x265 gives a lone frame a random timestamp.
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:bframes=0"}),
    "vp8": ("libvpx", {"deadline": "realtime"}),
    "vp9": ("libvpx-vp9", {"deadline": "realtime"}),
    "mjpeg": ("mjpeg", {}),
    "mpeg2": ("mpeg2video", {}),  # FFmpeg's own, for the probes in which the codec plays no part.
}
INTERLACING = {"flags": av.codec.context.Flags.interlaced_dct}
COPIES = 48  # Under `fflags;nobuffer`, OpenCV loses the frames that FFmpeg studies while it opens a clip.

# swscale's limited-range gains in 16.16 fixed point: V to red, U to blue, U to green, V to green.
MATRICES = {
    "BT.601": (104597, 132201, -25675, -53279),
    "BT.709": (117489, 138438, -13975, -34925),
    "BT.2020": (110013, 140363, -12277, -42626),
    "FCC": (104448, 132798, -24759, -53109),
    "SMPTE 240M": (117579, 136230, -16907, -35559),
}
SITING_NAMES = {
    CENTRED: "center", (1, 0): "left", (0, 0): "topleft", (0, 1): "top", (2, 0): "bottomleft", (2, 1): "bottom",
}  # fmt: skip
# With 10 bits, old builds go wrong wherever the coded size is padded.
TRIAL_HW = {Layout.NV12: (64, 64), Layout.P010: (70, 76)}

Trial = tuple[av.VideoFrame, np.ndarray]  # One frame, as PyAV decodes it and as OpenCV shows it.
# The standards of these codecs leave a decoder no freedom.
BIT_EXACT = ("av1", "ffv1", "h264", "hevc", "vp8", "vp9")
# Other codecs are probed, each with this encoder and pixel format.
INEXACT_CODECS = {
    "flv1": ("flv", "yuv420p"), "mjpeg": ("mjpeg", "yuvj422p"), "mpeg1video": ("mpeg1video", "yuv420p"),
    "mpeg2video": ("mpeg2video", "yuv420p"), "mpeg4": ("mpeg4", "yuv420p"), "msmpeg4v3": ("msmpeg4", "yuv420p"),
    "prores": ("prores_ks", "yuv422p10le"), "wmv1": ("wmv1", "yuv420p"), "wmv2": ("wmv2", "yuv420p"),
}  # fmt: skip
# Up to 4.12, OpenCV ignores the matrix.
CONVERSIONS: tuple[dict[str, Any], ...] = ({}, {"src_colorspace": "ITU601"})
FRAMES, BASE_SIDE = 6, 64
BASE_HW = (BASE_SIDE, BASE_SIDE)
# PyAV 18 does not show a frame's chroma siting, which its swscale heeds. So a conversion has to hold for each kind.
SITINGS = ("unspecified", "left", "topleft")
# An H.264 SEI unit that asks for strong grain at every level of luma.
GRAIN = bytes.fromhex("00000106130800e00000ff0190a080")


def conversion_for(card: Card, tags: ColourTags) -> tuple[str, Conversion] | None:
    """Finds the conversion with which the kernel equals OpenCV for these tags. Call it through `card.keep`."""
    layout = LAYOUTS[tags.pixel_format]
    if layout.extra_bits:
        tags = tags._replace(codec="hevc")  # PyAV's libvpx is built for 8 bits alone.
        # A PyAV that lost the siting would report the centre for every video.
        if tags.siting == CENTRED and not conversion_for(card, tags._replace(siting=Siting(0, 0))):
            return None
    if not (trial := tagged_trial(tags, TRIAL_HW[layout], {})):
        return None
    frame, shown = trial
    with card.working():
        planes = card.upload(torch.from_numpy(as_from_nvdec(frame)))
        return matching_conversion(card, planes, PixelFormat(layout, TRIAL_HW[layout]), tags.siting, shown)


def matching_conversion(
    card: Card, planes: torch.Tensor, pixels: PixelFormat, siting: Siting, shown: np.ndarray
) -> tuple[str, Conversion] | None:
    """Returns the first conversion with which the kernel draws these planes as OpenCV showed them, and its name."""
    for (matrix, gains), heeded in itertools.product(MATRICES.items(), dict.fromkeys([siting, CENTRED])):
        limited = Conversion(16, 65536 * 255 // 219, *gains, *heeded)
        full = Conversion(0, 65536, *(int(gain * 224 / 255) for gain in gains), *heeded)
        for span, conversion in (("limited", limited), ("full", full)):
            if draws_the_same(card, planes, dataclasses.replace(pixels, conversion=conversion), shown):
                return f"{matrix}, {span} range", conversion
    return None


def tagged_trial(
    tags: ColourTags, size_hw: tuple[int, int], options: dict[str, str], rewrite: Callable[[bytes], bytes] = bytes
) -> Trial | None:
    """Has PyAV and OpenCV read a frame of noise with these tags. Returns None if no clip can carry the tags."""
    encoder, usual_options = _encoder_for(tags.codec)
    frame, rng = av.VideoFrame(size_hw[1], size_hw[0], tags.pixel_format), np.random.default_rng(0)
    has_ten_bits = LAYOUTS.get(tags.pixel_format) is Layout.P010
    for plane in frame.planes:
        pairs = np.frombuffer(rng.bytes(plane.buffer_size), np.uint16)
        plane.update((pairs >> 6 if has_ten_bits else pairs).tobytes())
    if has_ten_bits:
        options = options | {"chroma_sample_location": SITING_NAMES[tags.siting]}
    settings = dict(zip(TAGS, tags[2:6], strict=True))
    with contextlib.suppress(av.FFmpegError):
        clip = encode_clip([frame], encoder, usual_options | options, "matroska", settings, rewrite=rewrite)
        if (trials := read_by_both(clip, 1)) and ColourTags.of(tags.codec, trials[0][0]) == tags:
            return trials[0]
    return None


def as_from_nvdec(frame: av.VideoFrame) -> np.ndarray:
    """Lays a 4:2:0 frame out as NVDEC does: the rows of luma, and then rows with U and V in turns."""
    sample, shift = (np.uint8, 0) if LAYOUTS[frame.format.name] is Layout.NV12 else (np.uint16, 6)
    y, u, v = (samples_of(plane, sample) for plane in frame.planes)
    return (np.concatenate([y, np.dstack([u, v]).reshape(len(u), -1)]) << shift).view(np.uint8)


@once
def orientation_for(clockwise_degrees: int) -> Orientation:
    """Finds out what OpenCV does to a video for which it reports this rotation."""
    if not clockwise_degrees:
        return Orientation.UPRIGHT
    frame = av.VideoFrame.from_ndarray(Orientation.marker(), format="bgr24").reformat(format="yuv420p", threads=1)
    shown = _read_with_opencv(encode_clip([frame], *_encoder_for("mpeg2"), "mp4", {}, clockwise_degrees), 1)
    return Orientation.of_marker(shown[0]) if shown else Orientation.UPRIGHT


def orientation_of(capture: cv2.VideoCapture) -> Orientation:
    return orientation_for(int(capture.get(cv2.CAP_PROP_ORIENTATION_META)) % 360)


def opencv_version() -> tuple[int, ...]:
    return tuple(map(int, cv2.__version__.split(".")[:2]))


def may_garble_interlaced() -> bool:
    """Judges by OpenCV's version alone. The probe waits for an interlaced frame, since a failure prints an error."""
    return (4, 13) <= opencv_version() <= (5, 0)


@once
def garbles_interlaced() -> bool | None:
    """Finds out whether OpenCV hands out a stale buffer for an interlaced frame. Returns None if unknown."""
    if missing_encoder("mpeg2"):
        return None
    frame = av.VideoFrame.from_ndarray(np.full((96, 64), 128, np.uint8), format="yuv420p")
    shown = _read_with_opencv(encode_clip([frame], *_encoder_for("mpeg2"), "mp4", INTERLACING), 1)
    return not shown or bool(np.abs(shown[0].astype(int) - 130).max() > 8)


def missing_encoder(codec: str) -> str:
    """Says why this codec cannot be probed. The text is empty if it can be."""
    encoder = ENCODERS[codec][0]
    if encoder in av.codecs_available:
        return ""
    return f"PyAV has no {encoder} encoder to probe OpenCV with (its wheel on PyPI has one)"


def _encoder_for(codec: str) -> tuple[str, dict[str, str]]:
    if reason := missing_encoder(codec):
        raise NotExact(reason)
    return ENCODERS[codec]


def encode_clip(
    frames: Sequence[av.VideoFrame],
    encoder: str,
    options: dict[str, str],
    container_format: str,
    settings: dict[str, Any],
    clockwise_degrees: int = 0,
    rewrite: Callable[[bytes], bytes] = bytes,
) -> bytes:
    """Returns a video file of these frames. A lone frame is repeated, and `rewrite` may change each packet's bytes."""
    clip = io.BytesIO()
    with av.open(clip, "w", format=container_format) as container:
        stream = cast(av.VideoStream, container.add_stream(encoder, 25, dict(options)))
        shape = {"width": frames[0].width, "height": frames[0].height, "pix_fmt": frames[0].format.name}
        for name, value in {"thread_count": 1, **shape, **settings}.items():
            setattr(stream.codec_context, name, value)
        if clockwise_degrees:
            stream.set_display_rotation(-clockwise_degrees)
        packets = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        for number, coded in enumerate(packets * (COPIES if len(frames) == 1 else 1)):
            packet = padded_packet(rewrite(bytes(coded)))
            packet.stream, packet.time_base, packet.is_keyframe = stream, coded.time_base, coded.is_keyframe
            packet.pts = packet.dts = number
            container.mux(packet)
    return clip.getvalue()


def read_by_both(clip: bytes, most: int) -> list[Trial]:
    with av.open(io.BytesIO(clip), "r") as container:
        frames = list(itertools.islice(container.decode(video=0), most))
    return list(zip(frames, _read_with_opencv(clip, most), strict=False))


def _read_with_opencv(clip: bytes, most: int) -> list[np.ndarray]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(clip)
        file.flush()
        capture = open_capture(file.name, threads=1)
        return [image for _ in range(most) if (image := capture.read()[1]) is not None]


class Look(NamedTuple):
    """All that decides how swscale converts a frame, except its siting. Of its size, only the remainder matters."""

    pixel_format: str
    tags: tuple[int, ...]
    is_interlaced: bool
    size_hw: tuple[int, ...]

    @classmethod
    def of(cls, frame: av.VideoFrame) -> Self:
        size_hw = tuple(min(side, BASE_SIDE + side % 16) for side in (frame.height, frame.width))
        return cls(frame.format.name, tuple(int(getattr(frame, tag)) for tag in TAGS), frame.interlaced_frame, size_hw)


def to_bgr(
    frame: av.VideoFrame,
    reformatter: VideoReformatter,
    conversion: dict[str, Any],
    orientation: Orientation = Orientation.UPRIGHT,
    shown_hw: Sequence[int | None] = (None, None),
) -> np.ndarray:
    """Converts and turns a frame with PyAV's swscale, and scales it to `shown_hw` if that is given."""
    height, width = shown_hw[::-1] if orientation & Orientation.TRANSPOSE else shown_hw
    converted = reformatter.reformat(frame, width, height, "bgr24", interpolation="BICUBIC", threads=1, **conversion)
    down, across = (-1 if orientation & flip else 1 for flip in (Orientation.FLIP_Y, Orientation.FLIP_X))
    image = converted.to_ndarray()[::down, ::across]
    return np.ascontiguousarray(image.swapaxes(0, 1) if orientation & Orientation.TRANSPOSE else image)


def swscale_settings(look: Look) -> dict[str, Any]:
    """Returns the arguments with which PyAV's swscale gives what OpenCV shows, or raises `NotExact`."""
    if look.is_interlaced and may_garble_interlaced() and garbles_interlaced():
        return {}
    # Before 4.13, deep 4:2:0 depends on the coded picture's padding, which a probe in another codec does not have.
    is_erratic = "420p1" in look.pixel_format and opencv_version() < (4, 13)
    if is_erratic or (conversion := _swscale_settings(look)) is None:
        raise NotExact(f"OpenCV converts this {look.pixel_format} video in a way that PyAV does not")
    return conversion


@once
def _swscale_settings(look: Look) -> dict[str, Any] | None:
    settings = dict(zip(TAGS, look.tags, strict=True)) | (INTERLACING if look.is_interlaced else {})
    # Each of these encoders holds formats or tags that the others lose.
    for encoder in ("ffv1", "mjpeg", "libx264", "mpeg2video"):
        sited = (_trials(encoder, look.pixel_format, 1, look.size_hw, settings, siting) for siting in SITINGS)
        trials = [each[0] for each in sited if each]
        if trials and Look.of(trials[0][0]) == look:
            return next((conversion for conversion in CONVERSIONS if _are_alike(trials, conversion)), None)
    return None


@once
def decodes_alike(codec: str) -> bool:
    if codec not in INEXACT_CODECS:
        return codec in BIT_EXACT
    trials = _trials(*INEXACT_CODECS[codec], FRAMES, BASE_HW, {})
    return any(_are_alike(trials, conversion) for conversion in CONVERSIONS)


@once
def adds_grain_alike() -> bool:
    """Probes film grain, which no standard fixes. FFmpeg makes it in the same way for H.264 and HEVC."""
    plain, grainy = (_trials("libx264", "yuv420p", 2, BASE_HW, {}, sei=sei) for sei in (b"", GRAIN))
    return _are_alike(grainy, {}) and not np.array_equal(plain[0][1], grainy[0][1])


def _are_alike(trials: Sequence[Trial], conversion: dict[str, Any]) -> bool:
    matches = [np.array_equal(to_bgr(frame, VideoReformatter(), conversion), shown) for frame, shown in trials]
    return bool(matches) and all(matches)


def _trials(
    encoder: str,
    pixel_format: str,
    count: int,
    size_hw: tuple[int, ...],
    settings: dict[str, Any],
    siting: str = SITINGS[0],
    sei: bytes = b"",
) -> list[Trial]:
    """Has PyAV and OpenCV read `count` frames of moving noise. Returns no trials if the clip cannot be encoded."""
    formats = av.Codec(encoder, "w").video_formats if encoder in av.codecs_available else None
    if pixel_format not in (each.name for each in formats or ()):
        return []
    container_format = "matroska" if settings or encoder == "prores_ks" else "avi"
    options = {"strict": "unofficial", "chroma_sample_location": siting}
    noise = np.random.default_rng(0).integers(0, 256, (*size_hw, 3), np.uint8)
    frames = [av.VideoFrame.from_ndarray(np.roll(noise, number, (0, 1)), "bgr24") for number in range(count)]
    try:
        # PyAV keeps the scaler in a thread-local, and a forked child that drops it would wait for its threads.
        frames = [frame.reformat(format=pixel_format, threads=1) for frame in frames]
        for number, frame in enumerate(frames):
            frame.pts = number
            for tag in set(TAGS).intersection(settings):
                setattr(frame, tag, settings[tag])
        clip = encode_clip(frames, encoder, options, container_format, settings, rewrite=lambda data: sei + data)
    except av.FFmpegError:
        return []
    return read_by_both(clip, count)
