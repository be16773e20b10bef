"""PyAV's FFmpeg is not OpenCV's. Tiny clips show where the two decode and convert alike."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from yolo_dali.decoders import probes
from yolo_dali.render.pictures import Pixels
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.once import once
from yolo_dali.video.tags import padded_packet

# Their standards leave no freedom.
BIT_EXACT = ("av1", "ffv1", "h264", "hevc", "vp8", "vp9")
# The others' encoders, with a format that each takes.
ENCODERS = {
    "flv1": ("flv", "yuv420p"), "mjpeg": ("mjpeg", "yuvj422p"), "mpeg1video": ("mpeg1video", "yuv420p"),
    "mpeg2video": ("mpeg2video", "yuv420p"), "mpeg4": ("mpeg4", "yuv420p"), "msmpeg4v3": ("msmpeg4", "yuv420p"),
    "prores": ("prores_ks", "yuv422p10le"), "wmv1": ("wmv1", "yuv420p"), "wmv2": ("wmv2", "yuv420p"),
}  # fmt: skip
TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
# Up to 4.12, OpenCV ignores the matrix.
CONVERSIONS: tuple[dict[str, Any], ...] = ({}, {"src_colorspace": "ITU601"})
FRAMES, BASE_SIDE = 6, 64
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
    def of(cls, frame: av.VideoFrame) -> Look:
        size_hw = tuple(min(side, BASE_SIDE + side % 16) for side in (frame.height, frame.width))
        return cls(frame.format.name, tuple(int(getattr(frame, tag)) for tag in TAGS), frame.interlaced_frame, size_hw)


def to_bgr(frame: av.VideoFrame, conversion: dict[str, Any], reformatter: VideoReformatter | None = None) -> Pixels:
    reformatter = reformatter or VideoReformatter()
    return reformatter.reformat(frame, format="bgr24", interpolation="BICUBIC", threads=1, **conversion).to_ndarray()


def conversion_for(look: Look) -> dict[str, Any]:
    """The arguments with which PyAV's swscale gives what OpenCV shows. Raises `NotExact` if there are none."""
    if look.is_interlaced and probes.may_garble_interlaced() and probes.garbles_interlaced():
        return {}
    # There it depends on the padding of the coded picture, which a probe in another codec does not have.
    is_erratic = "420p1" in look.pixel_format and probes.opencv_version() < (4, 13)
    if is_erratic or (conversion := _conversion_for(look)) is None:
        raise NotExact(f"OpenCV converts this {look.pixel_format} video in a way that PyAV does not")
    return conversion


@once
def _conversion_for(look: Look) -> dict[str, Any] | None:
    settings: dict[str, Any] = dict(zip(TAGS, look.tags, strict=True))
    if look.is_interlaced:
        settings["flags"] = av.codec.context.Flags.interlaced_dct
    # Each holds formats or tags that the others lose.
    for encoder in ("ffv1", "mjpeg", "libx264", "mpeg2video"):
        clips = (_clip(encoder, look.pixel_format, look.size_hw, settings, 1, siting=siting) for siting in SITINGS)
        pairs = [pair for clip in clips for pair in _read_by_both(clip)[:1]]
        if pairs and Look.of(pairs[0][0]) == look:
            return next((each for each in CONVERSIONS if _are_alike(pairs, each)), None)
    return None


@once
def decodes_alike(codec: str) -> bool:
    if codec not in ENCODERS:
        return codec in BIT_EXACT
    pairs = _read_by_both(_clip(*ENCODERS[codec], (BASE_SIDE, BASE_SIDE), {}, FRAMES))
    return any(_are_alike(pairs, conversion) for conversion in CONVERSIONS)


@once
def adds_grain_alike() -> bool:
    """FFmpeg has one synthesis for H.264 and HEVC, which no standard fixes."""
    plain, grainy = (_read_by_both(_clip("libx264", "yuv420p", (BASE_SIDE,) * 2, {}, 2, sei)) for sei in (b"", GRAIN))
    return _are_alike(grainy, {}) and not np.array_equal(plain[0][1], grainy[0][1])


def _are_alike(pairs: Sequence[tuple[av.VideoFrame, Pixels]], conversion: dict[str, Any]) -> bool:
    return bool(pairs) and all(np.array_equal(to_bgr(frame, conversion), shown) for frame, shown in pairs)


def _read_by_both(clip: bytes) -> list[tuple[av.VideoFrame, Pixels]]:
    if not clip:
        return []
    with av.open(io.BytesIO(clip), "r") as container:
        frames, shown = list(itertools.islice(container.decode(video=0), FRAMES)), probes.read_with_opencv(clip, FRAMES)
    return list(zip(frames, shown, strict=False))


def _clip(
    encoder: str, pixel_format: str, size_hw: tuple[int, ...], settings: dict[str, Any], count: int, sei: bytes = b"",
    siting: str = SITINGS[0],
) -> bytes:  # fmt: skip
    """Nothing if that cannot be encoded."""
    if encoder not in av.codecs_available or pixel_format not in (
        f.name for f in av.Codec(encoder, "w").video_formats or ()
    ):
        return b""
    clip, shape = io.BytesIO(), {"height": size_hw[0], "width": size_hw[1], "pix_fmt": pixel_format}
    try:
        with av.open(clip, "w", format="matroska" if settings or encoder == "prores_ks" else "avi") as container:
            options = {"strict": "unofficial", "chroma_sample_location": siting}
            stream = cast(av.VideoStream, container.add_stream(encoder, 25, options))
            for name, value in {"thread_count": 1, **shape, **settings}.items():
                setattr(stream.codec_context, name, value)
            frames = [*_moving_noise(size_hw, pixel_format, count, settings), None]
            packets = [packet for frame in frames for packet in stream.encode(frame)]
            # Under `fflags;nobuffer`, OpenCV loses the frames that FFmpeg studies while it opens a clip.
            for number, coded in enumerate(packets * (probes.COPIES if count == 1 else 1)):
                packet = padded_packet(sei + bytes(coded))
                packet.stream, packet.time_base, packet.is_keyframe = stream, coded.time_base, coded.is_keyframe
                packet.pts = packet.dts = number
                container.mux(packet)
    except av.FFmpegError:
        return b""
    return clip.getvalue()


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
