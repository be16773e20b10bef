"""Generated footage. It is textured and noisy, because flat pictures hide wrong arithmetic."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import av
import cv2
import numpy as np

from yolo_dali.render.pictures import Pixels

FPS = 30
PAN_PIXELS = 256
STAMP_BITS = 16
ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast"}),
    "hevc": ("libx265", {"preset": "ultrafast"}),
    "vp8": ("libvpx", {"deadline": "realtime", "b": "1M"}),
    "vp9": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "b": "1M"}),
    "av1": ("libsvtav1", {"preset": "12"}),
}
BT709, BT601, BT2020, HLG, LIMITED, FULL = 1, 6, 9, 18, 1, 2


def scene(size_hw: tuple[int, int], count: int, seed: int = 0, noise: int = 8) -> Iterator[Pixels]:
    """BGR frames of a camera that pans over coloured shapes."""
    rng = np.random.default_rng(seed)
    height, width = size_hw
    canvas_wh = (width + PAN_PIXELS, height + PAN_PIXELS)
    canvas = cv2.resize(rng.integers(0, 256, (9, 12, 3), dtype=np.uint8), canvas_wh, interpolation=cv2.INTER_CUBIC)
    for _ in range(120):
        x, y, radius = rng.integers(0, (*canvas_wh, max(canvas_wh) // 12)).tolist()
        cv2.circle(canvas, (x, y), radius, rng.integers(0, 256, 3).tolist(), int(rng.choice([-1, 2, 5])))
    grain = rng.integers(0, noise, (height + 16, width + 16, 3), dtype=np.uint8)
    for index in range(count):
        pan, y, x = abs(2 * index % (2 * PAN_PIXELS) - PAN_PIXELS), index % 13, index % 7
        yield cv2.add(canvas[pan : pan + height, pan : pan + width], grain[y : y + height, x : x + width])


def noisy(size_hw: tuple[int, int], count: int = 1, seed: int = 0) -> Iterator[Pixels]:
    return scene(size_hw, count, seed, noise=40)


def stamped(frames: Iterable[Pixels]) -> Iterator[Pixels]:
    """Writes each frame's number across its middle, in a way that survives encoding and letterboxing."""
    for number, frame in enumerate(frames):
        height, width = frame.shape[:2]
        bits = number >> (np.arange(width) * STAMP_BITS // width) & 1
        frame[height * 7 // 16 : height * 9 // 16] = 255 * bits[:, None]
        yield frame


def camera_phase(camera: int) -> float:
    """How far into each frame period a simulated camera ticks. Real ones do not tick together."""
    return camera * 0.618 % 1


def read_stamps(middle_rows: Pixels) -> list[int]:
    """The number in one channel of each stamped frame's middle row."""
    centres = (2 * np.arange(STAMP_BITS) + 1) * middle_rows.shape[1] // (2 * STAMP_BITS)
    return ((middle_rows[:, centres] > 127) @ (1 << np.arange(STAMP_BITS))).tolist()


def write_h264(path: Path, frames: Iterable[Pixels], **x264_options: str) -> Path:
    return write_video(path, frames, "h264", options={"g": "60", "sc_threshold": "0", **x264_options})


def write_ten_bit_hevc(path: Path, frames: Iterable[Pixels], **x265_options: str) -> Path:
    options = {"g": "60", "x265-params": "log-level=none:scenecut=0", **x265_options}
    return write_video(path, frames, "hevc", options=options, pix_fmt="yuv420p10le")


def write_hlg(path: Path, frames: Iterable[Pixels]) -> Path:
    """As an iPhone that is held upright writes it, but for the Dolby Vision units."""
    options = {"b": "8M", "g": str(FPS), "x265-params": "log-level=none:scenecut=0"}
    tags = {
        "colorspace": BT2020,
        "color_primaries": BT2020,
        "color_trc": HLG,
        "color_range": LIMITED,
        "codec_tag": "hvc1",
    }
    return write_video(path, frames, "hevc", options=options, pix_fmt="yuv420p10le", tags=tags, matrix=(-90, False))


def write_mjpeg(path: Path, frames: Iterable[Pixels]) -> Path:
    """As a webcam sends it: 4:2:2, with the standard Huffman tables."""
    options = {"qmin": "4", "qmax": "4", "huffman": "default"}
    tags = {"thread_count": 1}  # Threads would add restart markers.
    return write_video(path, frames, "mjpeg", options=options, pix_fmt="yuvj422p", tags=tags)


def write_mpeg4(path: Path, frames: Iterable[Pixels]) -> Path:
    """As OpenCV writes it: a key frame every 12, and no B-frames."""
    return write_video(path, frames, "mpeg4", options={"qmin": "3", "qmax": "3", "g": "12"}, tags={"thread_count": 1})


def write_video(path: Path, frames: Iterable[Pixels], codec: str, rate: int = FPS, **settings: Any) -> Path:
    """Takes the settings of `add_video`."""
    first = next(frames := iter(frames))
    planes: Iterator[Pixels] = (cv2.cvtColor(f, cv2.COLOR_BGR2YUV_I420) for f in itertools.chain([first], frames))
    with av.open(path, "w") as container:
        stream = add_video(container, first.shape[:2], codec, rate, **settings)
        container.mux(encoded(stream, timed((av.VideoFrame.from_ndarray(p, format="yuv420p") for p in planes), rate)))
    return path


def add_video(
    container: av.container.OutputContainer,
    size_hw: Sequence[int],
    codec: str,
    rate: int,
    options: Mapping[str, str] | None = None,
    pix_fmt: str = "yuv420p",
    tags: Mapping[str, object] | None = None,
    matrix: tuple[int, bool] | None = None,
) -> av.VideoStream:
    """`tags` are codec settings, and `matrix` is (degrees anticlockwise, mirrored)."""
    encoder, defaults = ENCODERS.get(codec, (codec, {}))
    if encoder not in av.codecs_available:
        raise ValueError(f"PyAV has no {encoder} encoder to make the clips with (its wheel on PyPI has one)")
    stream = cast(av.VideoStream, container.add_stream(encoder, rate, {**defaults, **(options or {})}))
    for name, value in {"height": size_hw[0], "width": size_hw[1], "pix_fmt": pix_fmt, **(tags or {})}.items():
        setattr(stream.codec_context, name, value)
    if matrix:
        stream.set_display_rotation(matrix[0], hflip=matrix[1])
    return stream


def timed(
    images: Iterable[Pixels | av.VideoFrame], rate: int, times: Sequence[int] | None = None
) -> Iterator[av.VideoFrame]:
    """Arrays are BGR, and `times` are in frames."""
    for index, image in enumerate(images):
        frame = image if isinstance(image, av.VideoFrame) else av.VideoFrame.from_ndarray(image, format="bgr24")
        frame.pts, frame.time_base = times[index] if times else index, Fraction(1, rate)
        yield frame


def encoded(stream: av.VideoStream, frames: Iterable[av.VideoFrame]) -> list[av.Packet]:
    return [packet for frame in itertools.chain(frames, [None]) for packet in stream.encode(frame)]


def write_photo(
    path: Path, size_hw: tuple[int, int], settings: Sequence[int] = (), seed: int = 0, grey: bool = False
) -> Path:
    """The suffix decides the format, and `settings` are those of `cv2.imwrite`."""
    pixels = next(noisy(size_hw, seed=seed))
    is_encoded, data = cv2.imencode(path.suffix, pixels[..., 1] if grey else pixels, list(settings))
    if not is_encoded:
        raise ValueError(f"OpenCV cannot write {path}")
    path.write_bytes(data.tobytes())
    return path


def sampling(name: str) -> list[int]:
    """The settings for a JPEG's chroma, such as "420"."""
    return [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}")]


def exif(orientation: int, order: str = ">") -> bytes:
    entry = struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 0x112, 3, 1, orientation, 0, 0)
    return b"Exif\0\0" + (b"MM" if order == ">" else b"II") + entry


def with_app1(path: Path, *payloads: bytes) -> Path:
    data = path.read_bytes()
    segments = b"".join(b"\xff\xe1" + struct.pack(">H", len(payload) + 2) + payload for payload in payloads)
    path.write_bytes(data[:2] + segments + data[2:])
    return path


def looped_packets(clip: Path, loops: int) -> Iterator[av.Packet]:
    """The clip's packets over and over, with timestamps that run on."""
    for loop in range(loops):
        with av.open(clip, "r") as container:
            stream = container.streams.video[0]
            shift = loop * (stream.duration or 0)
            for packet in container.demux(stream):
                if packet.pts is not None and packet.dts is not None:
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    yield packet


def write_looped(path: Path, clip: Path, loops: int) -> Path:
    with av.open(clip, "r") as template, av.open(path, "w") as container:
        stream = container.add_stream_from_template(template.streams.video[0])
        for packet in looped_packets(clip, loops):
            packet.stream = stream
            container.mux(packet)
    return path
