"""Writes the videos and images that the tests read: the package's generator, and the oddities that only tests need."""

import functools
import io
import itertools
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from harness.cache import made_once
from yolo_dali.cli import samples
from yolo_dali.cli.samples import BT709, exif, sampling, with_app1  # noqa: F401
from yolo_dali.video.tags import samples_of

BT601, BT2020, LIMITED, FULL = 6, 9, 1, 2  # FFmpeg's numbers for these colour tags.
SIZE_HW = (160, 208)  # Above the smallest that NVDEC takes in any codec.
INTERLACED = {"flags": av.codec.context.Flags.interlaced_dct}


def _encoded_once(write):
    """Many tests ask for the same video. Each gets a copy of its own."""

    @functools.wraps(write)
    def video(path, *given, **named):
        make = functools.partial(write, path, *given, **named)
        if named.get("images") or named.get("before"):  # No `repr` tells these apart.
            return make()
        return made_once(path, (Path(path).suffix, given, sorted(named.items())), make)

    return video


def noisy(size_hw, count=1, seed=0):
    return samples.scene(size_hw, count, seed, samples.NOISY)


@_encoded_once
def video(
    path, size_hw=SIZE_HW, count=8, codec="h264", *, options=None, pix_fmt="yuv420p", tags=None, matrix=None,
    times=None, rate=30, images=None, before=None, muxing=None, seed=0,
):  # fmt: skip
    """`tags` are codec settings, `matrix` is (degrees anticlockwise, mirrored), and `times` are in frames.

    `before(container)` may add streams ahead of the video, and return packets for them.
    """
    options, tags = dict(options or {}), {"thread_count": 1, **(tags or {})}
    needs_vpxenc = codec == "vp9" and pix_fmt.endswith("le")
    if codec == "hevc":
        too_short_for_b_frames = "bframes=0:" * (count < 3)  # x265 would give them random timestamps.
        options["x265-params"] = f"log-level=none:pools=none:{too_short_for_b_frames}{options.get('x265-params', '')}"
    with av.open(str(path), "w", options=muxing) as container:
        later = before(container) if before else None
        stored_as = "yuv420p" if needs_vpxenc else pix_fmt
        stream = samples.add_video(container, size_hw, codec, rate, options, stored_as, tags, matrix)
        container.start_encoding()
        container.mux(later() if later else [])
        frames = _timed(images or noisy(size_hw, count, seed), rate, times)
        if needs_vpxenc:
            container.mux(_encoded_by_vpxenc(list(frames), stream, pix_fmt, options))
        else:
            container.mux([packet for frame in itertools.chain(frames, [None]) for packet in stream.encode(frame)])
    return path


def _timed(images, rate, times):
    for index, image in enumerate(images):
        frame = image if isinstance(image, av.VideoFrame) else av.VideoFrame.from_ndarray(image, format="bgr24")
        frame.pts, frame.time_base = times[index] if times else index, Fraction(1, rate)
        yield frame


def _encoded_by_vpxenc(frames, stream, pix_fmt, options):
    """PyAV's libvpx is built for 8 bits alone."""
    if not shutil.which("vpxenc"):
        pytest.skip("needs vpxenc")
    context, bits = stream.codec_context, pix_fmt[-4:-2]
    planes = (plane for frame in frames for plane in frame.reformat(format=pix_fmt).planes)
    matrix = {BT709: "bt709", BT601: "smpte170", BT2020: "bt2020"}.get(context.colorspace, "unknown")
    command = f"""vpxenc - -o - -q --ivf --codec=vp9 --profile=2 -b {bits} --input-bit-depth={bits} --cpu-used=8
        -w {context.width} -h {context.height} --color-space={matrix} --target-bitrate=1000
        --kf-max-dist={options.get("g", 128)} --lossless={options.get("lossless", 0)} --passes=1"""
    raw = b"".join(samples_of(plane).tobytes() for plane in planes)
    with av.open(io.BytesIO(subprocess.check_output(command.split(), input=raw))) as coded:
        packets = [packet for packet in coded.demux() if packet.size]
    for packet, frame in zip(packets, frames, strict=True):
        packet.stream, packet.pts, packet.dts, packet.time_base = stream, frame.pts, frame.pts, frame.time_base
    return packets


def remux(source, path, change=lambda packets: packets, muxing=None):
    """Copies the video packets, after `change` has had its way with their list."""
    with av.open(str(source)) as old, av.open(str(path), "w", options=muxing) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return path


def packet_spans(path):
    """The (offset, size) of each video packet in the file."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def image(path, size_hw=(97, 131), settings=(), seed=0, grey=False):
    samples.write_photo(Path(path), size_hw, settings, seed, grey)
    return path


def pillow_image(path, mode="RGB", size_hw=(97, 131), **settings):
    Image.fromarray(next(noisy(size_hw))).convert(mode).save(path, **settings)
    return path


def silence(packets, at_seconds=0):
    def before(container):
        stream = container.add_stream("aac", 48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024 * packets), np.float32), format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 48000, int(48000 * at_seconds)
        return lambda: stream.encode(frame) + stream.encode(None)

    return before


def other_video_first(container):
    stream = container.add_stream("libx264", 30)
    context = stream.codec_context
    context.height, context.width = 64, 96
    frames = [av.VideoFrame.from_ndarray(picture, format="bgr24") for picture in noisy((64, 96), 3)]
    return lambda: [packet for frame in [*frames, None] for packet in stream.encode(frame)]


def cover_art(container):
    stream = container.add_stream("mjpeg", 1)
    context = stream.codec_context
    context.height, context.width, context.pix_fmt = 64, 64, "yuvj420p"
    stream.disposition = av.stream.Disposition.attached_pic
    cover = io.BytesIO()
    Image.fromarray(next(noisy((64, 64)))).save(cover, "JPEG")
    packet = av.Packet(cover.getvalue())
    packet.stream, packet.pts, packet.dts, packet.time_base = stream, 0, 0, Fraction(1)
    return lambda: [packet]
