"""Cameras and recordings of which OpenCV or NVDEC alone would lose or garble frames."""

import numpy as np
import pytest

from harness import corpus, reference
from harness.bitstreams import grain, with_message
from harness.compare import assert_same_bytes
from harness.corpus import INTERLACED
from tests.live import servers
from tests.live.watching import numbers
from tests.support import eventually
from yolo_dali import LoadStreams
from yolo_dali.video.capture import VARIABLE


def played(loader):
    return np.stack([item[2][0] for item in loader])


@pytest.mark.colour
@pytest.mark.parametrize("options", ["", "flags;low_delay"])
def test_an_interlaced_camera(streams, keep, tmp_path, monkeypatch, options):
    footage = servers.Footage(tmp_path / "f.mp4", count=30, tags=INTERLACED)
    footage.frames = reference.frames_mended(footage.path)
    monkeypatch.setenv(VARIABLE, options)
    assert numbers(streams(keep(servers.HastyCamera(footage)).url, buffer=True), footage, 9) == [*range(9)]


@pytest.mark.colour
@pytest.mark.parametrize("is_served", [False, True])
def test_a_recording_that_becomes_interlaced(streams, keep, tmp_path, is_served):
    parts = [
        corpus.video(tmp_path / "p.ts", count=12, options={"bf": "0"}, times=range(12 * n, 99), seed=n, tags=tags)
        .read_bytes()
        for n, tags in enumerate([{}, INTERLACED])
    ]  # fmt: skip
    (path := tmp_path / "v.ts").write_bytes(b"".join(parts))
    source = keep(servers.FileServer(tmp_path)).root + "/v.ts" if is_served else path
    assert_same_bytes(played(streams(source, buffer=True)), np.stack(reference.frames_mended(path)))


@pytest.mark.parametrize("options", ["", "flags;low_delay"])
@pytest.mark.parametrize("is_served", [False, True])
def test_a_recording_whose_picture_pauses(streams, keep, tmp_path, monkeypatch, is_served, options):
    times = [*range(5), *range(3000, 3004)]
    path = corpus.video(tmp_path / "v.mp4", count=9, times=times, options={"bf": "0"}, before=corpus.silence(4690))
    expected = reference.frames(corpus.remux(path, tmp_path / "silent.mp4"))
    monkeypatch.setenv(VARIABLE, options)
    source = keep(servers.FileServer(tmp_path)).root + "/v.mp4" if is_served else path
    assert_same_bytes(played(streams(source, buffer=True)), np.stack(expected))


def test_a_camera_with_film_grain_on_some_frames_leaves_the_card(card, keep, wide, tmp_path):
    camera = keep(
        servers.HttpCamera(type("Grainy", (), {"path": with_message(tmp_path, "h264", 19, grain("h264"), 45)[1]}))
    )
    loader = keep(LoadStreams(camera.url, 64))
    assert "film grain" in eventually(lambda: loader.cameras[0].decoder.reason)


@pytest.mark.colour
def test_a_still_scene_is_not_taken_for_interlaced(keep, tmp_path, monkeypatch):
    path = corpus.video(tmp_path / "v.mp4", images=[np.full((160, 208, 3), 90, np.uint8)] * 8, options={"bf": "0"})
    monkeypatch.setenv(VARIABLE, "flags;low_delay")
    loader = keep(LoadStreams(keep(servers.FileServer(tmp_path)).root + "/v.mp4", 64, device="cpu", buffer=True))
    assert_same_bytes(played(loader), np.stack(reference.frames(path)))
