"""Slow consumers, broken cameras, and leaving."""

import copy
import itertools
import signal
import socket
import subprocess
import time
import traceback

import pytest

from harness import corpus
from tests.live import servers
from tests.live.servers import Footage, HttpCamera
from tests.live.watching import watch_until
from tests.support import eventually, on_card, our_threads, python_command, run_python
from yolo_dali import LoadStreams
from yolo_dali.live import mailbox, opencv_feed


def test_a_fast_consumer_never_sees_a_frame_twice(streams, keep, wide):
    seen = [wide.number_of(item[2][0]) for item in itertools.islice(streams(keep(HttpCamera(wide)).url), 40)]
    assert all(a != b for a, b in itertools.pairwise(seen))


def test_a_slow_consumer_gets_the_latest_frame(streams, keep, wide):
    loader = streams(keep(HttpCamera(wide)).url)
    for _ in range(3):
        target = loader.cameras[0].decoded + 25
        eventually(lambda target=target: loader.cameras[0].decoded >= target)
        (original,), newest = next(loader)[2], loader.cameras[0].decoded - 1  # This camera starts at frame 0.
        assert wide.number_of(original) in {number % 90 for number in range(target - 1, newest + 1)}
    assert loader.cameras[0].dropped >= 70


def test_frames_that_nobody_will_see_are_not_converted(keep, wide, monkeypatch):
    converted, convert = [], opencv_feed.Pictures.from_bgr
    monkeypatch.setattr(opencv_feed.Pictures, "from_bgr", lambda image: converted.append(1) or convert(image))
    loader = keep(LoadStreams(keep(HttpCamera(wide)).url, device="cpu"))
    time.sleep(0.5)
    before, target = len(converted), loader.cameras[0].decoded + 20
    eventually(lambda: loader.cameras[0].decoded >= target)
    assert len(converted) == before


def without(footage, path, lost):
    """The same camera, but the packets with these numbers never arrive."""
    lossy = copy.copy(footage)
    lossy.path = corpus.remux(footage.path, path, lambda packets: [p for n, p in enumerate(packets) if n not in lost])
    return lossy


def test_after_a_lost_frame_the_card_waits_for_a_key_frame(card, keep, wide, tmp_path):
    loader = keep(LoadStreams(keep(HttpCamera(without(wide, tmp_path / "f.mp4", [20]))).url, 64, buffer=True))
    assert [wide.number_of(item[2][0]) for item in itertools.islice(loader, 25)] == [*range(20), *range(30, 35)]
    assert loader.cameras[0].decoder.name == "nvdec"


def test_a_camera_that_leaves_out_frames_in_every_gop_goes_to_opencv(card, keep, wide, tmp_path):
    loader = keep(LoadStreams(keep(HttpCamera(without(wide, tmp_path / "f.mp4", range(2, 90, 15)))).url, 64))
    assert "not there" in eventually(lambda: loader.cameras[0].decoder.reason)


def test_a_full_buffer_counts_what_overflows(streams, keep, wide, monkeypatch):
    monkeypatch.setattr(mailbox, "BUFFERED_FRAMES", 5)
    loader = streams((camera := keep(HttpCamera(wide))).url, buffer=True)
    eventually(lambda: loader.cameras[0].dropped >= 10)
    camera.fault = "down"
    state = eventually(lambda: not (state := loader.cameras[0]).connected and state)
    assert state.decoded - state.dropped == 5
    assert [wide.number_of(next(loader)[2][0]) for _ in range(5)] == [(state.dropped + n) % 90 for n in range(5)]


@pytest.mark.parametrize(
    ("codec", "options"), [("h264", {}), ("h264", {"bf": "2", "slices": "4"}), ("hevc", {})], ids=str
)
def test_no_half_frame_after_a_cut_or_a_join_in_mid_gop(streams, keep, tmp_path, wide, codec, options):
    footage = Footage(tmp_path / "f.mp4", (360, 640), 45, codec, {"crf": "12", **options})
    flaky = keep(HttpCamera(footage, first=7))
    loader = streams([keep(HttpCamera(wide)).url, flaky.url], buffer=True)
    for outage in (1, 2):
        flaky.fault = "cut in mid-frame"
        watch_until(loader, [wide, footage], lambda cameras: not cameras[1].connected and not cameras[1].fresh)
        flaky.fault = None
        watch_until(loader, [wide, footage], lambda cameras, n=outage: cameras[1].reconnects == n and cameras[1].fresh)
    assert loader.cameras[0].reconnects == 0


def test_close_ends_the_wait_for_a_stalled_camera(streams, keep, wide):
    others = set(our_threads())
    loader = streams((camera := keep(HttpCamera(wide))).url, timeout=120)
    camera.fault = "stalled"
    time.sleep(0.3)
    loader.close()
    assert next(loader, None) is None
    eventually(lambda: set(our_threads()) <= others)


@pytest.mark.parametrize("cause", ["Connection refused", "5XX", "no answer within 1 s"])
def test_a_source_that_cannot_be_opened(device, keep, wide, no_threads_left, cause):
    (down := keep(HttpCamera(wide))).fault = "down"
    mute = keep(socket.create_server(("127.0.0.1", 0)))
    port = mute.getsockname()[1] if "answer" in cause else servers.free_port()
    url = down.url if cause == "5XX" else f"rtsp://127.0.0.1:{port}/cam"
    healthy = [] if "answer" in cause else [keep(HttpCamera(wide)).url]
    with pytest.raises(AssertionError, match=f"Failed to open {url}: .*{cause}"):
        LoadStreams([*healthy, url], device=device, timeout=1 if "answer" in cause else 10)


def test_secrets_reach_the_camera_and_nothing_else(streams, keep, wide, caplog, capfd):
    camera = keep(HttpCamera(wide))
    urls = [camera.url.replace("//", "//admin:hunter2@") + f"?channel=1&token=hunter{n}" for n in (3, 4)]
    loader = streams(urls)
    camera.fault = "down"
    eventually(lambda: not any(state.connected for state in loader.cameras))
    with pytest.raises(AssertionError) as failure:
        streams(urls[0])
    assert ("/camera?channel=1&token=hunter3", "Basic YWRtaW46aHVudGVyMg==") in camera.requests
    assert len(set(loader.sources)) == 2
    assert "is lost" in caplog.text
    shown = (
        loader,
        vars(loader),
        loader.cameras,
        caplog.text,
        capfd.readouterr(),
        traceback.format_exception(failure.value),
    )
    assert "hunter" not in repr(shown)


WATCH = """
    import sys, yolo_dali
    loader = yolo_dali.LoadStreams(sys.argv[2:], timeout=5)
    for _ in loader:
        if loader.count == 5:
            print(flush=True)
            if sys.argv[1] == "exit":
                break
"""


def test_exit_without_close(best_card, keep, wide, tmp_path):
    mjpeg = Footage(tmp_path / "f.mov", codec="mjpeg", pix_fmt="yuvj420p")
    result = run_python("-c", on_card(WATCH), "exit", keep(HttpCamera(wide)).url, keep(HttpCamera(mjpeg, "mpjpeg")).url)
    assert result.returncode == 0
    assert "Traceback" not in result.stderr


def test_ctrl_c_while_the_camera_is_stalled(best_card, keep, wide):
    camera = keep(HttpCamera(wide))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(**python_command("-c", on_card(WATCH), "wait", camera.url), **pipes) as child:
        child.stdout.readline()
        camera.fault = "stalled"
        time.sleep(0.3)
        child.send_signal(signal.SIGINT)
        errors = child.communicate(timeout=60)[1]
    assert child.returncode == -signal.SIGINT
    assert errors.count("Traceback") == 1
