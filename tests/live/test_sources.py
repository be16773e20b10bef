"""Each kind of source, and the interface that YOLOv5's callers rely on."""

import itertools
import sys
import time
import types

import cv2
import numpy as np
import psutil
import pytest
import torch

from harness import corpus, reference
from harness.compare import assert_same_bytes
from tests.live import servers
from tests.live.servers import Footage, HttpCamera
from tests.live.watching import numbers
from tests.support import eventually
from yolo_dali import FallbackError, LoadStreams
from yolo_dali.live.address import parse_sources


def test_the_tuple_and_the_attributes(streams, keep, wide):
    cameras = [keep(HttpCamera(wide)) for _ in range(2)]
    loader = streams([camera.url for camera in cameras])
    names, im, im0s, cap, s = next(iter(loader))
    assert names == loader.sources == [camera.url.replace(":", "_") for camera in cameras]
    assert (type(im), im.shape, type(im0s[0]), cap, s) == (np.ndarray, (2, 3, 96, 128), np.ndarray, None, "")
    assert (len(loader), loader.mode, loader.count, loader.rect, loader.auto) == (2, "stream", 0, True, True)
    assert (loader.fps, loader.frames) == ([30, 30], [float("inf")] * 2)
    assert_same_bytes(np.stack(loader.imgs), np.stack(im0s))
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_different_shapes_turn_auto_off(streams, keep, wide, tall, output):
    loader = streams([keep(HttpCamera(wide)).url, keep(HttpCamera(tall)).url], output=output)
    assert (loader.rect, loader.auto) == (False, False)
    for _, im, im0s, _, _ in itertools.islice(loader, 10):
        assert isinstance(im, torch.Tensor) == (output == "torch")
        for footage, image, original in zip((wide, tall), im, im0s, strict=True):
            assert_same_bytes(image, reference.boxed(footage.frames[footage.number_of(original)], 128, auto=False))
            image[:] = np.asarray(original)[:] = 0  # A repeated frame must not show this.


def test_transforms(streams, wide):
    _, im, im0s, _, _ = next(streams(wide.path, transforms=lambda bgr: bgr[:5]))
    assert_same_bytes(im, im0s[0][None, :5])


@pytest.mark.parametrize("vid_stride", [1, 4])
def test_buffered_files_give_every_frame_and_end(streams, wide, tall, tmp_path, vid_stride):
    (tmp_path / "cams.streams").write_bytes(f"\ufeff{wide.path} \r\n\r\n{tall.path}\r\n".encode())
    loader = streams(tmp_path / "cams.streams", buffer=True, vid_stride=vid_stride)
    pairs = [(wide.number_of(item[2][0]), tall.number_of(item[2][1])) for item in loader]
    assert pairs == [(number, number) for number in range(0, 90, vid_stride)]
    assert loader.frames == [90, 90]


def test_new_parameters_that_need_more_surfaces_lose_no_frame(card, tmp_path):
    parts = [
        corpus.video(tmp_path / f"{refs}.ts", options={"refs": refs}, muxing={"mpegts_flags": "initial_discontinuity"})
        for refs in ("1", "12")
    ]
    (path := tmp_path / "v.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    with LoadStreams(path, 64, buffer=True, fallback=False) as loader:
        assert_same_bytes(np.stack([item[2][0] for item in loader]), np.stack(reference.frames(path)))


def test_a_file_plays_at_its_own_rate(streams, tmp_path):
    footage, start = Footage(tmp_path / "f.mp4", count=30, options={"bf": "2"}), time.monotonic()
    seen = numbers(streams(footage.path), footage)
    assert time.monotonic() - start > 0.9
    assert seen == sorted(set(seen))


def test_a_file_that_changes_size_goes_on_as_opencv_does(streams, tmp_path):
    parts = [corpus.video(tmp_path / f"{side}.ts", (side, 208), 20) for side in (160, 200)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_same_bytes(np.stack([item[2][0] for item in streams(path, buffer=True)]), np.stack(reference.frames(path)))


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_mjpeg_between_h264s(streams, keep, wide, tall, tmp_path, device, output):
    mjpeg = Footage(tmp_path / "f.mov", codec="mjpeg", pix_fmt="yuvj420p")
    cameras = (HttpCamera(wide), HttpCamera(mjpeg, "mpjpeg"), HttpCamera(tall))
    loader = streams([keep(camera).url for camera in cameras], output=output)
    for _, im, im0s, _, _ in itertools.islice(loader, 10):
        for footage, image, original in zip((wide, mjpeg, tall), im, im0s, strict=True):
            assert_same_bytes(image, reference.boxed(footage.frames[footage.number_of(original)], 128, auto=False))
    h264 = "ffmpeg" if device else "nvdec"
    assert [camera.decoder.name for camera in loader.cameras] == [h264, "ffmpeg" if device else "nvjpeg", h264]


def test_a_forbidden_fallback(card, tmp_path, no_threads_left):
    with pytest.raises(FallbackError, match="mpeg4"):
        LoadStreams(corpus.video(tmp_path / "v.avi", codec="mpeg4"), fallback=False)


@pytest.mark.parametrize(
    "muxing", [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "single_file"}, {"hls_enc": "1"}], ids=str
)
def test_hls_behind_a_login_and_a_redirection(streams, keep, wide, tmp_path, monkeypatch, muxing):
    monkeypatch.chdir(tmp_path)
    corpus.remux(wide.path, "index.m3u8", muxing={"hls_time": "1", "hls_list_size": "0", **muxing})
    server = keep(servers.FileServer(tmp_path, login="me:secret"))
    url = f"{server.root}/moved/index.m3u8".replace("//", "//me:secret@")
    assert numbers(streams(url, buffer=True), wide) == [*range(90)]


def test_a_video_file_by_any_name_is_not_a_list(streams, wide, tmp_path):
    (path := tmp_path / "recording.bin").write_bytes(wide.path.read_bytes())
    assert numbers(streams(path, buffer=True), wide) == [*range(90)]


def test_rtmp(card, keep, wide):
    url = f"rtmp://127.0.0.1:{servers.free_port()}/live/cam"
    server = keep(servers.publisher(wide, url, "flv"))
    eventually(psutil.Process(server.process.pid).net_connections)
    assert len(set(numbers(keep(LoadStreams(url, timeout=4)), wide, 20))) > 15


def test_a_camera_index(streams, wide, monkeypatch):
    asked, real = [], cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: asked.append(index) or real(str(wide.path)))
    with streams("3") as loader:
        original = next(loader)[2][0]
    monkeypatch.undo()
    wide.number_of(original)
    assert (asked[0], loader.sources) == (3, ["3"])


def test_youtube_is_resolved_by_the_extra(streams, keep, wide, monkeypatch):
    page, camera = "https://www.youtube.com/watch?v=abc", keep(HttpCamera(wide))
    monkeypatch.setitem(sys.modules, "yt_dlp", None)
    with pytest.raises(AssertionError, match="`youtube` extra"):
        streams(page)

    class Client:
        def __init__(self, options):
            self.extract_info = lambda url, download: {"url": {page: camera.url}[url]}

        def __enter__(self):
            return self

        def __exit__(self, *exception):
            pass

    monkeypatch.setitem(sys.modules, "yt_dlp", types.SimpleNamespace(YoutubeDL=Client, DownloadError=KeyError))
    assert len(set(numbers(loader := streams(page), wide, 3))) == 3
    assert loader.sources == ["https_//www.youtube.com/watch_v_abc"]


def test_bad_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"file\.streams does not exist"):
        LoadStreams()
    (tmp_path / "empty.streams").write_text("\n")
    with pytest.raises(ValueError, match="no sources are listed"):
        LoadStreams(tmp_path / "empty.streams")


def test_a_line_of_a_list_may_hold_several_sources(streams, wide, tall, tmp_path):
    (spaced := tmp_path / "my clip.mp4").write_bytes(wide.path.read_bytes())
    (listed := tmp_path / "cams.streams").write_text(f"{wide.path} \t{tall.path}\n{spaced}\n")
    assert streams(listed).sources == [str(wide.path), str(tall.path), str(spaced)]


def test_a_line_of_a_list_may_name_its_camera(tmp_path):
    (listed := tmp_path / "cams.streams").write_text("Front door: rtsp://me:a b@127.0.0.1/1\n0 rtsp://127.0.0.1/2\n")
    assert [(address.name, address.target) for address in parse_sources(listed)] == [
        ("Front door", "rtsp://me:a b@127.0.0.1/1"), ("", "0"), ("", "rtsp://127.0.0.1/2"),
    ]  # fmt: skip
    listed.write_text("mistyped.mp4 rtsp://me:SECRET@127.0.0.1/1")
    with pytest.raises(FileNotFoundError, match=r"mistyped\.mp4 rtsp://127\.0\.0\.1/1 does not exist"):
        parse_sources(listed)
