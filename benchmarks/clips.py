"""Writes clips in the formats that only the benchmarks need, and loops them into long videos."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import numpy as np

from yolo_dali.cli.samples import FPS, write_video

BT2020, HLG, LIMITED = 9, 18, 1  # FFmpeg's numbers for these colour tags.


def write_ten_bit_hevc(path: Path, frames: Iterable[np.ndarray], **x265_options: str) -> Path:
    options = {"g": "60", "x265-params": "log-level=none:scenecut=0", **x265_options}
    return write_video(path, frames, "hevc", options=options, pix_fmt="yuv420p10le")


def write_hlg(path: Path, frames: Iterable[np.ndarray]) -> Path:
    """Writes what an iPhone that is held upright does, but for the Dolby Vision units."""
    options = {"b": "8M", "g": str(FPS), "x265-params": "log-level=none:scenecut=0"}
    tags = {
        "colorspace": BT2020,
        "color_primaries": BT2020,
        "color_trc": HLG,
        "color_range": LIMITED,
        "codec_tag": "hvc1",
    }
    return write_video(path, frames, "hevc", options=options, pix_fmt="yuv420p10le", tags=tags, matrix=(-90, False))


def write_mjpeg(path: Path, frames: Iterable[np.ndarray]) -> Path:
    """Writes what a webcam sends: 4:2:2, with the standard Huffman tables."""
    options = {"qmin": "4", "qmax": "4", "huffman": "default"}
    tags = {"thread_count": 1}  # Threads would add restart markers.
    return write_video(path, frames, "mjpeg", options=options, pix_fmt="yuvj422p", tags=tags)


def write_mpeg4(path: Path, frames: Iterable[np.ndarray]) -> Path:
    """Writes what OpenCV does: a key frame every 12, and no B-frames."""
    return write_video(path, frames, "mpeg4", options={"qmin": "3", "qmax": "3", "g": "12"}, tags={"thread_count": 1})


def looped_packets(clip: Path, loops: int) -> Iterator[av.Packet]:
    """Yields the clip's packets over and over, with timestamps that run on."""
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


def camera_phase(camera: int) -> float:
    """Returns how far into each frame period a simulated camera ticks. Real ones do not tick together."""
    return camera * 0.618 % 1
