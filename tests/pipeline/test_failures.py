"""Whatever goes wrong on our threads reaches the caller, and leaves nothing behind."""

import itertools
import threading

import pytest

from harness import corpus
from tests.support import our_threads
from yolo_dali import LoadImages, LoadStreams
from yolo_dali.live.camera import Camera
from yolo_dali.pipeline import finish
from yolo_dali.pipeline.ordered import OrderedQueue


class Unusual(BaseException):
    pass


def fail(*_):
    raise Unusual


@pytest.fixture
def mixed(tmp_path, long_clip):
    return [*(corpus.image(tmp_path / f"{n}.jpg") for n in range(5)), long_clip]


@pytest.mark.parametrize("started", range(8))
def test_a_thread_that_cannot_start(mixed, device, monkeypatch, started):
    start, calls = threading.Thread.start, itertools.count()

    def limited(thread):
        if thread.name.startswith("yolo_dali ") and next(calls) >= started:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        list(LoadImages(mixed * 4, 64, device=device))
    assert not our_threads()


@pytest.mark.parametrize(("crops", "error"), [(fail, Unusual), ([(0, 0, 999, 9)], ValueError)])
def test_crops_that_fail_release_the_pass(mixed, device, crops, error):
    for files in (mixed, mixed[-1:]):
        with pytest.raises(error):
            list(LoadImages(files, device=device).batches(4, crops=crops))
        assert not our_threads()


def test_a_worker_that_fails_between_jobs(mixed, device, monkeypatch):
    monkeypatch.setattr(OrderedQueue, "_start", fail)
    with pytest.raises(Unusual):
        list(LoadImages(mixed, device=device))
    assert not our_threads()


def test_a_run_is_not_lost_to_the_next_ones_failure(long_clip, card, monkeypatch):
    start, lengths = finish.Download.start, []

    def once(self, runs):
        if lengths:
            raise KeyError
        lengths.append(len(runs[0]))
        return start(self, runs)

    monkeypatch.setattr(finish.Download, "start", once)
    seen = []
    with pytest.raises(KeyError):
        seen.extend(LoadImages(long_clip, 64))
    assert [len(seen)] == lengths


def test_a_camera_whose_thread_fails(long_clip, monkeypatch):
    monkeypatch.setattr(Camera, "_play_once", fail)
    with pytest.raises(Unusual):
        LoadStreams(long_clip, device="cpu")
