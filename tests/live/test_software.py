"""FFmpeg decodes from our connection, and gives what OpenCV gives on the source itself."""

import os
import signal

import numpy as np
import pytest

from harness import corpus, reference
from harness.compare import assert_same_bytes
from tests.live.servers import FileServer, Footage, HttpCamera
from tests.live.watching import numbers
from tests.support import eventually
from yolo_dali import LoadStreams

BT709 = {"colorspace": 1, "color_range": 2, "color_primaries": 1, "color_trc": 1}


def assert_plays_as_opencv_does(loader, path):
    assert_same_bytes(np.stack([item[2][0] for item in loader]), np.stack(reference.frames(path)))


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "container_format"),
    [("mjpeg", "yuvj444p", "mpjpeg"), ("h264", "yuv444p", "mpegts"), ("mpeg2video", "yuv420p", "mpegts")],
)
def test_a_camera_sees_one_client(streams, keep, tmp_path, codec, pix_fmt, container_format):
    footage = Footage(tmp_path / "f.mov", count=30, codec=codec, pix_fmt=pix_fmt)
    loader = streams((camera := keep(HttpCamera(footage, container_format))).url, buffer=True)
    assert numbers(loader, footage, 5) == [*range(5)]
    assert (loader.cameras[0].decoder.name, len(camera.requests)) == ("ffmpeg", 1)


@pytest.mark.colour
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("b-frames.mp4", {"options": {"bf": "3"}, "tags": BT709}),
        ("odd.mp4", {"size_hw": (98, 130)}),
        ("ten-bits.mkv", {"codec": "hevc", "pix_fmt": "yuv420p10le"}),
        ("v.flv", {"options": {"bf": "2"}}),
        ("v.avi", {"codec": "mpeg4", "options": {"bf": "2"}}),
        ("v.webm", {"codec": "vp9"}),
        ("v.wmv", {"codec": "wmv2"}),
        ("turned.mp4", {"matrix": (90, False)}),
        ("container-colours.mkv", {"codec": "mpeg4", "tags": BT709}),
        ("trimmed.mp4", {"times": range(-3, 9)}),
        ("v.gif", {"codec": "gif", "pix_fmt": "rgb8"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_on_the_web(streams, keep, tmp_path, name, settings):
    path = corpus.video(tmp_path / name, count=12, **settings)
    assert_plays_as_opencv_does(streams(f"{keep(FileServer(tmp_path)).root}/{name}", buffer=True), path)


def test_new_parameters_in_the_container(streams, keep, tmp_path):
    first, second = (
        corpus.video(tmp_path / f"{coder}.flv", options={"coder": coder, "bf": "0"}, times=range(start, start + 8))
        for coder, start in (("cabac", 0), ("cavlc", 8))
    )
    (path := tmp_path / "v.flv").write_bytes(first.read_bytes() + second.read_bytes()[13:])
    assert len(reference.frames(path)) == 16
    assert_plays_as_opencv_does(streams(f"{keep(FileServer(tmp_path)).root}/v.flv", buffer=True), path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_hide_an_outage(keep, wide):
    camera = keep(HttpCamera(wide))
    loader = keep(LoadStreams(camera.url, device="cpu", timeout=2))
    if not (child := os.fork()):
        signal.pause()
        os._exit(0)
    try:
        camera.fault = "stalled"
        eventually(lambda: not loader.cameras[0].connected)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
