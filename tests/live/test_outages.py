"""Cameras that keep their connection, or end it politely, and yet give no picture."""

import pytest

from harness import corpus
from tests.live.servers import FileServer, Footage, HttpCamera
from tests.live.watching import numbers, watch_until
from tests.support import eventually, our_threads
from yolo_dali.live import feed
from yolo_dali.video.capture import VARIABLE


@pytest.mark.parametrize("fault", ["no video", "only a stream that began late"])
def test_other_streams_do_not_hide_that_the_video_stopped(streams, keep, wide, caplog, fault):
    camera = keep(HttpCamera(wide, sound=True))
    loader = streams(camera.url, timeout=2)
    camera.fault = fault
    eventually(lambda: "is lost (no video for 2 s)" in caplog.text)
    camera.fault = None
    watch_until(loader, [wide], lambda cameras: cameras[0].reconnects and cameras[0].fresh)


@pytest.mark.parametrize("fault", ["no video", "only a stream that began late"])
def test_other_streams_do_not_hold_up_the_exit(streams, keep, wide, fault):
    others = set(our_threads())  # An earlier test's loader may still await the garbage collector.
    camera = keep(HttpCamera(wide, sound=True))
    loader = streams(camera.url, timeout=120)
    camera.fault = fault
    eventually(lambda: loader.cameras[0].age_seconds > 1)
    loader.close()
    eventually(lambda: set(our_threads()) <= others)


def test_video_that_is_declared_and_never_sent(streams, keep, wide):
    (camera := keep(HttpCamera(wide, sound=True))).fault = "no video"
    with pytest.raises(AssertionError, match=r"no (video for|answer within) 1 s"):
        streams(camera.url, timeout=1)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_a_key_frame_may_take_longer_than_the_timeout(streams, keep, tmp_path, device, codec):
    rare_keys = {"g": "999", "sc_threshold": "0", "x265-params": "keyint=999:scenecut=0:bframes=0"}
    footage = Footage(tmp_path / "f.mp4", codec=codec, options=rare_keys)
    camera = keep(HttpCamera(footage, first=1))  # The key frame is 3 s away.
    loader = streams(camera.url, timeout=2, buffer=True)
    assert numbers(loader, footage, 3) == [0, 1, 2]
    assert (len(camera.requests), loader.cameras[0].decoder.name) == (1, "ffmpeg" if device else "nvdec")


def test_the_wait_for_a_key_frame_has_a_limit(streams, keep, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "MAX_KEY_FRAME_SECONDS", 2.5)
    footage = Footage(tmp_path / "f.mp4", count=200, options={"g": "999", "sc_threshold": "0"})
    with pytest.raises(AssertionError, match=r"no key frame within 2\.5 s"):
        streams(keep(HttpCamera(footage, first=1)).url, timeout=2)


@pytest.mark.parametrize("options", ["", "probesize;5000000"], ids=["by PyAV", "by OpenCV"])
def test_a_stream_that_stops_short_of_its_duration_is_reopened(
    streams, keep, wide, tmp_path, caplog, monkeypatch, options
):
    monkeypatch.setenv(VARIABLE, options)
    corpus.remux(wide.path, tmp_path / "live.flv")
    server = keep(FileServer(tmp_path, tells_size=False, cuts=[0.4]))
    seen = numbers(streams(f"{server.root}/live.flv", buffer=True), wide)
    assert len(seen) > 100
    assert seen == [*range(len(seen) - 90), *range(90)]
    assert "is lost (it stopped short of its" in caplog.text


def test_a_download_that_breaks_goes_on_at_its_next_frame(streams, keep, tmp_path, caplog):
    footage = Footage(tmp_path / "v.mp4", options={"bf": "3", "b_strategy": "0"}, muxing={"movflags": "faststart"})
    server = keep(FileServer(tmp_path, cuts=[0.3, 0.45, 0.6, 0.75]))
    assert numbers(streams(f"{server.root}/v.mp4", buffer=True), footage) == [*range(90)]
    assert "is lost" in caplog.text


def test_a_playlist_that_lacks_its_last_segments_ends_with_a_warning(streams, keep, wide, tmp_path, caplog):
    corpus.remux(wide.path, tmp_path / "v.m3u8", muxing={"hls_time": "1", "hls_list_size": "0"})
    for name in ("v1.ts", "v2.ts"):
        (tmp_path / name).unlink()
    assert numbers(streams(f"{keep(FileServer(tmp_path)).root}/v.m3u8", buffer=True), wide) == [*range(30)]
    assert "stopped at frame 30: it stopped short of its 3 s" in caplog.text
