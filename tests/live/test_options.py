"""`OPENCV_FFMPEG_CAPTURE_OPTIONS` means for a camera what it means in YOLOv5."""

import threading
import warnings

import av
import psutil
import pytest

from harness import corpus
from tests.live import servers
from tests.live.publish import play
from tests.live.servers import HttpCamera
from tests.live.watching import numbers
from tests.support import on_card, run_cleanly
from yolo_dali.video.capture import VARIABLE


def test_transport_options_reach_the_camera_and_keep_the_card(streams, keep, wide, device, monkeypatch, caplog):
    monkeypatch.setenv(VARIABLE, "headers;X-Key: hunter2|user_agent;yolo|fflags;nobuffer|passphrase;hunter3")
    camera = keep(HttpCamera(wide))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        loader = streams(camera.url, timeout=3, buffer=True)
    seen = numbers(loader, wide, 20)
    assert seen == [(seen[0] + step) % 90 for step in range(20)]
    assert (camera.headers["X-Key"], camera.headers["User-Agent"], len(camera.requests)) == ("hunter2", "yolo", 1)
    assert loader.cameras[0].decoder.name == ("ffmpeg" if device else "nvdec")
    assert "hunter" not in caplog.text + "".join(str(warning.message) for warning in warned)


def test_the_probes_work_under_nobuffer(best_card, keep, wide):
    code = "import sys, yolo_dali; print(yolo_dali.LoadStreams(sys.argv[1]).cameras[0].decoder.name)"
    assert run_cleanly(on_card(code), keep(HttpCamera(wide)).url, **{VARIABLE: "fflags;nobuffer"}) == "nvdec\n"


def test_any_other_option_has_opencv_connect_once(streams, keep, wide, monkeypatch):
    monkeypatch.setenv(VARIABLE, "avdiscard;nonkey")
    camera = keep(HttpCamera(wide))
    loader = streams(camera.url, buffer=True)
    assert numbers(loader, wide, 3) == [0, 15, 30]
    assert (len(camera.requests), loader.cameras[0].decoder.reason) == (
        1,
        f"{VARIABLE} sets avdiscard",
    )
    assert numbers(streams(wide.path, buffer=True), wide) == [*range(0, 90, 15)]


def test_the_rtsp_transport_is_obeyed(streams, rtsp, publish, wide, monkeypatch):
    publish(wide, "cam")
    monkeypatch.setenv(VARIABLE, "rtsp_transport;udp|localaddr;127.0.0.1")
    with pytest.raises(AssertionError, match="Failed to open"):  # This server offers only TCP.
        streams(rtsp.url("cam"))


def test_an_sdp_file_is_a_live_source(streams, wide, tmp_path, device, monkeypatch):
    port, done = servers.free_port(), threading.Event()
    (path := tmp_path / "cam.sdp").write_text(
        f"v=0\nc=IN IP4 127.0.0.1\nm=video {port} RTP/AVP 96\na=rtpmap:96 H264/90000\na=fmtp:96 packetization-mode=1\n"
    )
    annex_b = corpus.remux(wide.path, tmp_path / "v.ts")  # It has the parameter sets in each key frame.

    def send():
        with av.open(f"rtp://127.0.0.1:{port}?localaddr=127.0.0.1", "w", "rtp") as output:
            play(annex_b, output, may_send=lambda: not done.is_set())

    monkeypatch.setenv(VARIABLE, "protocol_whitelist;file,rtp,udp|localaddr;127.0.0.1")
    (sender := threading.Thread(target=send)).start()
    try:
        loader = streams(path, timeout=4)
        assert numbers(loader, wide, 1)
        assert {socket.laddr.ip for socket in psutil.Process().net_connections("udp")} == {"127.0.0.1"}
        assert (loader.frames, loader.cameras[0].decoder.name) == ([float("inf")], "ffmpeg" if device else "nvdec")
    finally:
        done.set()
        sender.join()
