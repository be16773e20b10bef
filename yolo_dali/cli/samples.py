"""Generated footage. It is textured and noisy, because flat pictures hide wrong arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import av
import cv2
import numpy as np

from yolo_dali.render.pictures import Pixels

FPS = 30
PAN_PIXELS = 256
STAMP_BITS = 16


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
    return _write(path, frames, "libx264", "yuv420p", {"preset": "veryfast", "sc_threshold": "0", **x264_options})


def write_ten_bit_hevc(path: Path, frames: Iterable[Pixels], **x265_options: str) -> Path:
    options = {"preset": "ultrafast", "x265-params": "log-level=none:scenecut=0", **x265_options}
    return _write(path, frames, "libx265", "yuv420p10le", options)


def _write(path: Path, frames: Iterable[Pixels], encoder: str, pixel_format: str, options: dict[str, str]) -> Path:
    if encoder not in av.codecs_available:
        raise ValueError(f"PyAV has no {encoder} encoder to make the clips with (its wheel on PyPI has one)")
    with av.open(path, "w") as container:
        stream = cast(av.VideoStream, container.add_stream(encoder, FPS, {"g": "60", **options}))
        stream.codec_context.pix_fmt = pixel_format
        for index, frame in enumerate(frames):
            if not index:
                stream.codec_context.height, stream.codec_context.width = frame.shape[:2]
            planes: Pixels = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode(None))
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
