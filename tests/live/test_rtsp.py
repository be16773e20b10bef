"""Against a real RTSP server."""

import itertools
import signal
import subprocess
import time

import psutil
import pytest

from harness import reference
from harness.compare import assert_same_bytes
from tests.live.servers import Footage
from tests.live.watching import watch_until
from tests.support import eventually


def test_the_server_listens_only_on_loopback(rtsp):
    listeners = psutil.Process(rtsp.process.pid).net_connections("inet")
    assert {tuple(listener.laddr) for listener in listeners} == {("127.0.0.1", rtsp.port)}


@pytest.mark.parametrize(
    ("codec", "options", "pix_fmt"),
    [
        ("h264", {}, "yuv420p"),
        ("h264", {"bf": "2", "slices": "3"}, "yuv420p"),
        ("hevc", {}, "yuv420p"),
        ("hevc", {}, "yuv420p10le"),
    ],
    ids=str,
)
def test_frames_are_exact_from_a_join_in_mid_gop(
    rtsp, publish, streams, device, tmp_path, monkeypatch, codec, options, pix_fmt
):
    monkeypatch.setattr("yolo_dali.live.mailbox.BUFFERED_FRAMES", 1000)  # A busy machine must not overflow it.
    long_gop = {"g": "45", "x265-params": "keyint=45:open-gop=0:bframes=0"}
    footage = Footage(tmp_path / "f.mp4", codec=codec, options={**long_gop, **options}, pix_fmt=pix_fmt)
    publish(footage, "cam")
    time.sleep(0.3)
    loader, numbers = streams(rtsp.url("cam"), buffer=True), []
    for _, im, (im0,), _, _ in itertools.islice(loader, 50):
        numbers.append(footage.number_of(im0))
        assert_same_bytes(im[0], reference.boxed(im0, 128))
    assert numbers == [(numbers[0] + step) % 90 for step in range(50)]
    assert loader.cameras[0].decoder.name == ("ffmpeg" if device else "nvdec")


def test_a_killed_publisher_returns_at_another_size(rtsp, publish, streams, wide, tall):
    publish(wide, "steady")
    doomed = publish(wide, "flaky")
    loader = streams([rtsp.url("steady"), rtsp.url("flaky")], timeout=5)
    shape = next(loader)[1].shape
    doomed.close()
    watch_until(loader, [wide, wide], lambda cameras: not cameras[1].connected and not cameras[1].fresh)

    items = list(itertools.islice(loader, 10))
    assert len({wide.number_of(item[2][0]) for item in items}) == 10
    assert len({wide.number_of(item[2][1]) for item in items}) == 1

    publish(tall, "flaky")
    _, im, im0s, _, _ = eventually(lambda: (item := next(loader))[2][1].shape[0] == 280 and item)
    tall.number_of(im0s[1])
    assert im.shape == shape
    assert_same_bytes(im[1], reference.boxed(im0s[1], shape[2:], auto=False))
    assert [camera.reconnects for camera in loader.cameras] == [0, 1]


def test_a_restarted_server(rtsp, publish, streams, wide):
    publish(wide, "cam")
    loader = streams(rtsp.url("cam"), timeout=5)
    rtsp.close()
    eventually(lambda: not loader.cameras[0].connected)
    rtsp.start()
    watch_until(loader, [wide], lambda cameras: cameras[0].reconnects == 1 and cameras[0].fresh)


def test_a_silent_stall(rtsp, publish, streams, wide):
    publish(wide, "steady")
    frozen = publish(wide, "flaky").process
    loader = streams([rtsp.url("steady"), rtsp.url("flaky")], timeout=3)
    frozen.send_signal(signal.SIGSTOP)
    watch_until(loader, [wide, wide], lambda cameras: not cameras[1].connected)
    steady, stalled = loader.cameras
    assert steady.connected
    assert steady.age_seconds < stalled.age_seconds
    frozen.send_signal(signal.SIGCONT)
    watch_until(loader, [wide, wide], lambda cameras: cameras[1].reconnects and cameras[1].fresh)


def test_detect_py_on_cameras_of_different_shapes(rtsp, publish, yolov5, best_card, wide, tall, tmp_path):
    publish(wide, "wide")
    publish(tall, "tall")
    (tmp_path / "cams.streams").write_text(f"{rtsp.url('wide')}\n{rtsp.url('tall')}\n")
    script = yolov5.swapped_detect(tmp_path / "detect.py", "import harness.emulator; harness.emulator.install(); ")
    flags = ["--weights", yolov5.weights(), "--source", tmp_path / "cams.streams", "--imgsz", 320, "--save-txt"]
    command = yolov5.command(script, *flags, "--project", tmp_path, "--conf-thres", 0.1)

    def has_labels_for_both():
        assert detect.poll() is None
        return all(len(list(tmp_path.glob(f"exp/labels/{name}_*.txt"))) >= 3 for name in ("wide", "tall"))

    with subprocess.Popen(**command) as detect:
        try:
            eventually(has_labels_for_both, 120)
        finally:
            detect.kill()
