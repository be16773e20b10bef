"""Generated footage. It is textured and noisy, because flat pictures hide wrong arithmetic."""

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import av
import cv2
import numpy as np

FPS = 30
PAN_PIXELS, NOISY = 256, 40
ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast"}),
    "hevc": ("libx265", {"preset": "ultrafast"}),
    "vp8": ("libvpx", {"deadline": "realtime", "b": "1M"}),
    "vp9": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "b": "1M"}),
    "av1": ("libsvtav1", {"preset": "12"}),
}
BT709 = 1  # FFmpeg's number for this colour matrix, and for its primaries and transfer curve.
RATE, FRAMES, GOP = 8, 24, "8"
BT709_TAGS = dict.fromkeys(("colorspace", "color_primaries", "color_trc"), BT709)
# Sizes are (height, width). Most scale by an uneven ratio, which shows slips that 720p and 1080p hide.
VIDEOS: list[tuple[tuple[int, int], str, str, dict[str, Any]]] = [
    ((1080, 1920), "h264", "mp4", {"tags": BT709_TAGS}),
    ((480, 854), "h264", "mkv", {}),
    ((576, 704), "h264", "ts", {}),
    ((854, 480), "h264", "mp4", {}),
    ((360, 486), "h264", "mov", {"matrix": (90, False)}),
    ((162, 1442), "h264", "mp4", {}),
    ((500, 500), "hevc", "mp4", {}),
    ((306, 714), "hevc", "mkv", {"tags": BT709_TAGS}),
    ((700, 234), "vp9", "mkv", {}),
]
# Each photo has a size, a chroma sampling and an EXIF orientation.
PHOTOS = [
    ((1080, 1920), "420", 1), ((1512, 2016), "420", 6), ((427, 640), "420", 1), ((640, 427), "444", 1),
    ((640, 640), "422", 1), ((333, 333), "420", 3), ((97, 131), "444", 8), ((201, 2403), "420", 1),
    ((1999, 151), "422", 1), ((721, 1283), "grey", 1), ((1350, 1080), "420", 2), ((375, 1242), "420", 1),
]  # fmt: skip


def scene(size_hw: tuple[int, int], count: int, seed: int = 0, noise: int = 8) -> Iterator[np.ndarray]:
    """Yields the BGR frames of a camera that pans over coloured shapes."""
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


def write_h264(path: Path, frames: Iterable[np.ndarray], **x264_options: str) -> Path:
    return write_video(path, frames, "h264", options={"g": "60", "sc_threshold": "0", **x264_options})


def write_video(path: Path, frames: Iterable[np.ndarray], codec: str, rate: int = FPS, **settings: Any) -> Path:
    """Encodes BGR frames. `settings` are those of `add_video`."""
    first = next(frames := iter(frames))
    with av.open(path, "w") as container:
        stream = add_video(container, first.shape[:2], codec, rate, **settings)
        for index, image in enumerate(itertools.chain([first], frames)):
            planes: np.ndarray = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            frame.pts, frame.time_base = index, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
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
    """Adds a stream to encode into. `tags` are codec settings, and `matrix` is (degrees anticlockwise, mirrored)."""
    encoder, defaults = ENCODERS.get(codec, (codec, {}))
    if encoder not in av.codecs_available:
        raise ValueError(f"PyAV has no {encoder} encoder to make the clips with (its wheel on PyPI has one)")
    stream = cast(av.VideoStream, container.add_stream(encoder, rate, {**defaults, **(options or {})}))
    for name, value in {"height": size_hw[0], "width": size_hw[1], "pix_fmt": pix_fmt, **(tags or {})}.items():
        setattr(stream.codec_context, name, value)
    if matrix:
        stream.set_display_rotation(matrix[0], hflip=matrix[1])
    return stream


def write_photo(
    path: Path, size_hw: tuple[int, int], settings: Sequence[int] = (), seed: int = 0, grey: bool = False
) -> Path:
    """Writes a noisy picture. The suffix decides the format, and `settings` are those of `cv2.imwrite`."""
    pixels = next(scene(size_hw, 1, seed, NOISY))
    is_encoded, data = cv2.imencode(path.suffix, pixels[..., 1] if grey else pixels, list(settings))
    if not is_encoded:
        raise ValueError(f"OpenCV cannot write {path}")
    path.write_bytes(data.tobytes())
    return path


def sampling(name: str) -> list[int]:
    """Returns OpenCV's settings for a JPEG's chroma, such as "420"."""
    return [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}")]


def exif(orientation: int, order: str = ">") -> bytes:
    entry = struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 0x112, 3, 1, orientation, 0, 0)
    return b"Exif\0\0" + (b"MM" if order == ">" else b"II") + entry


def with_app1(path: Path, *payloads: bytes) -> Path:
    data = path.read_bytes()
    segments = b"".join(b"\xff\xe1" + struct.pack(">H", len(payload) + 2) + payload for payload in payloads)
    path.write_bytes(data[:2] + segments + data[2:])
    return path


def write_assortment(folder: Path) -> list[str]:
    """Writes the files of `check --generated`: many aspect ratios, in formats that all take the GPU path."""
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for seed, ((height, width), chroma, orientation) in enumerate(PHOTOS):
        path, is_grey = folder / f"{width}x{height}-{chroma}-exif{orientation}.jpg", chroma == "grey"
        write_photo(path, (height, width), () if is_grey else sampling(chroma), seed, is_grey)
        files.append(with_app1(path, exif(orientation)))
    for seed, ((height, width), codec, suffix, settings) in enumerate(VIDEOS):
        path = folder / f"{width}x{height}-{codec}{'-turned' * ('matrix' in settings)}.{suffix}"
        options = {"g": GOP, **({"x265-params": "log-level=none"} if codec == "hevc" else {})}
        frames = scene((height, width), FRAMES, seed)
        files.append(write_video(path, frames, codec, RATE, options=options, **settings))
    return list(map(str, files))
