"""PyAV's FFmpeg is not OpenCV's. Tiny clips show where the two decode and convert alike."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from yolo_dali.decoders import probes
from yolo_dali.render.pictures import Orientation, Pixels
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.forks import once
from yolo_dali.video.tags import TAGS

# The standards of these codecs leave a decoder no freedom.
BIT_EXACT = ("av1", "ffv1", "h264", "hevc", "vp8", "vp9")
# Other codecs are probed, each with this encoder and pixel format.
ENCODERS = {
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
) -> Pixels:
    """Converts and turns a frame with PyAV's swscale, and scales it to `shown_hw` if that is given."""
    height, width = shown_hw[::-1] if orientation & Orientation.TRANSPOSE else shown_hw
    converted = reformatter.reformat(frame, width, height, "bgr24", interpolation="BICUBIC", threads=1, **conversion)
    down, across = (-1 if orientation & flip else 1 for flip in (Orientation.FLIP_Y, Orientation.FLIP_X))
    image = converted.to_ndarray()[::down, ::across]
    return np.ascontiguousarray(image.swapaxes(0, 1) if orientation & Orientation.TRANSPOSE else image)


def conversion_for(look: Look) -> dict[str, Any]:
    """Returns the arguments with which PyAV's swscale gives what OpenCV shows, or raises `NotExact`."""
    if look.is_interlaced and probes.may_garble_interlaced() and probes.garbles_interlaced():
        return {}
    # Before 4.13, deep 4:2:0 depends on the coded picture's padding, which a probe in another codec does not have.
    is_erratic = "420p1" in look.pixel_format and probes.opencv_version() < (4, 13)
    if is_erratic or (conversion := _conversion_for(look)) is None:
        raise NotExact(f"OpenCV converts this {look.pixel_format} video in a way that PyAV does not")
    return conversion


@once
def _conversion_for(look: Look) -> dict[str, Any] | None:
    settings = dict(zip(TAGS, look.tags, strict=True)) | (probes.INTERLACING if look.is_interlaced else {})
    # Each of these encoders holds formats or tags that the others lose.
    for encoder in ("ffv1", "mjpeg", "libx264", "mpeg2video"):
        sited = (_trials(encoder, look.pixel_format, 1, look.size_hw, settings, siting) for siting in SITINGS)
        trials = [each[0] for each in sited if each]
        if trials and Look.of(trials[0][0]) == look:
            return next((conversion for conversion in CONVERSIONS if _are_alike(trials, conversion)), None)
    return None


@once
def decodes_alike(codec: str) -> bool:
    if codec not in ENCODERS:
        return codec in BIT_EXACT
    trials = _trials(*ENCODERS[codec], FRAMES, BASE_HW, {})
    return any(_are_alike(trials, conversion) for conversion in CONVERSIONS)


@once
def adds_grain_alike() -> bool:
    """Probes film grain, which no standard fixes. FFmpeg makes it in the same way for H.264 and HEVC."""
    plain, grainy = (_trials("libx264", "yuv420p", 2, BASE_HW, {}, sei=sei) for sei in (b"", GRAIN))
    return _are_alike(grainy, {}) and not np.array_equal(plain[0][1], grainy[0][1])


def _are_alike(trials: Sequence[probes.Trial], conversion: dict[str, Any]) -> bool:
    matches = [np.array_equal(to_bgr(frame, VideoReformatter(), conversion), shown) for frame, shown in trials]
    return bool(matches) and all(matches)


def _trials(
    encoder: str, pixel_format: str, count: int, size_hw: tuple[int, ...], settings: dict[str, Any],
    siting: str = SITINGS[0], sei: bytes = b"",
) -> list[probes.Trial]:  # fmt: skip
    """Has PyAV and OpenCV read `count` frames of moving noise. Returns no trials if the clip cannot be encoded."""
    formats = av.Codec(encoder, "w").video_formats if encoder in av.codecs_available else None
    if pixel_format not in (each.name for each in formats or ()):
        return []
    container_format = "matroska" if settings or encoder == "prores_ks" else "avi"
    options = {"strict": "unofficial", "chroma_sample_location": siting}
    try:
        frames = list(_moving_noise(size_hw, pixel_format, count, settings))
        clip = probes.encode_clip(frames, encoder, options, container_format, settings, rewrite=lambda data: sei + data)
    except av.FFmpegError:
        return []
    return probes.read_by_both(clip, count)


def _moving_noise(
    size_hw: tuple[int, ...], pixel_format: str, count: int, settings: dict[str, Any]
) -> Iterator[av.VideoFrame]:
    noise = np.random.default_rng(0).integers(0, 256, (*size_hw, 3), np.uint8)
    for number in range(count):
        frame = av.VideoFrame.from_ndarray(np.roll(noise, number, (0, 1)), "bgr24")
        # PyAV keeps the scaler in a thread-local, and a forked child that drops it would wait for its threads.
        frame = frame.reformat(format=pixel_format, threads=1)
        for tag in set(TAGS).intersection(settings):
            setattr(frame, tag, settings[tag])
        frame.pts = number
        yield frame
