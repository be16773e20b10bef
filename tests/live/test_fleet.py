"""Cameras that start late, are added, and are removed."""

import gc
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness import corpus
from tests import soak
from tests.live.servers import HastyCamera, HttpCamera
from tests.live.watching import batch_where
from tests.support import eventually, our_threads
from yolo_dali import FallbackError, LoadStreams


@pytest.fixture
def elsewhere():
    """Ask for it before `streams`, so that the loader closes first, and frees these threads."""
    with ThreadPoolExecutor(4) as threads:
        yield threads


def with_secrets(url):
    return url.replace("//", "//admin:hunter2@") + "?key=hunter3"


def test_cameras_that_are_down_at_the_start_join_later(streams, keep, wide, tall, caplog):
    late, early = cameras = keep(HttpCamera(tall)), keep(HttpCamera(wide))
    late.fault = early.fault = "down"
    loader = streams([with_secrets(camera.url) for camera in cameras], on_error="retry")
    footages = dict(zip(loader.sources, (tall, wide), strict=True))
    eventually(lambda: all("5XX" in camera.error and not camera.connected for camera in loader.cameras))
    assert (len(loader), loader.imgs) == (2, [None, None])

    early.fault = None
    names, im, im0s, _, _ = next(loader)
    assert (names, im.shape, len(im0s)) == (loader.sources[1:], (1, 3, 96, 128), 1)
    wide.number_of(im0s[0])

    late.fault = None
    batch = batch_where(loader, footages, lambda batch: len(batch) == 2)
    assert (batch.paths, batch.images.shape, loader.rect) == (loader.sources, (2, 3, 128, 128), False)
    assert [(camera.error, camera.reconnects) for camera in loader.cameras] == [("", 0)] * 2
    assert caplog.text.count("is down") == 2
    assert "hunter" not in repr((caplog.text, loader, loader.cameras, batch.paths))


def test_a_camera_that_never_answers_holds_nobody_up(elsewhere, streams, keep, wide, monkeypatch):
    monkeypatch.setattr("yolo_dali.loaders.streams.START_PATIENCE_SECONDS", 0.1)
    (mute := keep(HttpCamera(wide))).fault = "stalled"
    loader = streams([mute.url, keep(HttpCamera(wide)).url], on_error="retry", timeout=3600)
    loader.remove(loader.add(mute.url))
    assert next(loader.batches()).paths == loader.sources[1:]


def test_a_file_that_cannot_be_read_is_not_retried(tmp_path):
    (path := tmp_path / "v.mp4").write_bytes(bytes(100))
    with pytest.raises(AssertionError, match="Failed to open"):
        LoadStreams(path, device="cpu", on_error="retry")


def test_from_none_to_two_and_back(elsewhere, streams, keep, wide, tall, caplog):
    others, loader = set(our_threads()), streams([])
    waiting = elsewhere.submit(next, loader.batches())
    eventually(lambda: "has no cameras" in caplog.text)
    first = loader.add(keep(HttpCamera(wide)).url)
    assert waiting.result(30).paths == [first]

    second = elsewhere.submit(loader.add, keep(HttpCamera(tall)).url).result(30)
    footages = {first: wide, second: tall}
    assert batch_where(loader, footages, bool).paths == loader.sources == [first, second]
    elsewhere.submit(loader.remove, first).result(30)
    batch = batch_where(loader, footages, bool)
    assert (batch.paths, batch.images.shape, loader.fps) == ([second], (1, 3, 128, 96), [30])

    loader.remove(second)
    eventually(lambda: set(our_threads()) <= others)
    waiting = elsewhere.submit(list, loader)
    eventually(lambda: caplog.text.count("has no cameras") == 2)
    loader.close()
    assert waiting.result(30) == []
    assert "is lost" not in caplog.text


def test_threads_add_and_remove_while_it_runs(elsewhere, streams, keep, wide):
    loader, url = streams(keep(HttpCamera(wide)).url), keep(HastyCamera(wide)).url
    added = [elsewhere.submit(loader.add, url) for _ in range(4)]
    footages = defaultdict(lambda: wide)
    batch_where(loader, footages, lambda batch: len(batch) == 5)
    names = {name.result(30) for name in added}
    assert len(names) == 4
    removed = elsewhere.map(loader.remove, names)
    batch_where(loader, footages, lambda batch: len(batch) == 1)
    assert list(removed) == [None] * 4


def test_an_add_that_waits_stalls_nobody_and_ends_with_the_loader(elsewhere, streams, keep, wide):
    (mute := keep(HttpCamera(wide))).fault = "stalled"
    loader = streams(wide.path, buffer=True, timeout=3600)
    (name,), adding = loader.sources, elsewhere.submit(loader.add, mute.url)
    eventually(lambda: mute.requests)
    assert batch_where(loader, {name: wide}, lambda batch: batch.frame_numbers == [5]).paths == [name]
    loader.close()
    for attempt in (lambda: adding.result(30), lambda: loader.add(wide.path), lambda: loader.remove(name)):
        with pytest.raises(RuntimeError, match="is closed"):
            attempt()


def test_a_refused_change_leaves_the_loader_running(card, keep, wide, tmp_path):
    (down := keep(HttpCamera(wide))).fault = "down"
    (listed := tmp_path / "cams.streams").write_text(url := with_secrets(down.url))
    loader = keep(LoadStreams(wide.path, 128, buffer=True, fallback=False))
    (name,) = loader.sources
    for change, value, kind, message in [
        (loader.add, url, AssertionError, "Failed to open .*5XX"),
        (loader.add, [url], TypeError, "got a list"),
        (loader.add, None, TypeError, "got a NoneType"),
        (loader.add, listed, ValueError, "one by one"),
        (loader.add, url.removeprefix("http://"), FileNotFoundError, "is not a URL"),
        (loader.add, corpus.video(tmp_path / "v.avi", codec="mpeg4"), FallbackError, "mpeg4"),
        (loader.remove, url, ValueError, "no camera is named 'http://127"),
        (loader.remove, [url], ValueError, "named by a list"),
    ]:
        with pytest.raises(kind, match=message) as failure:
            change(value)
        assert "hunter" not in "".join(traceback.format_exception(failure.value))
    assert batch_where(loader, {name: wide}, bool).paths == loader.sources == [name]


def test_a_dropped_loader_stops_the_cameras_that_were_added(keep, wide):
    others, loader = set(our_threads()), LoadStreams([], device="cpu")
    loader.add(keep(HastyCamera(wide)).url)
    del loader
    gc.collect()
    eventually(lambda: set(our_threads()) <= others)


def test_cameras_that_come_and_go_leave_nothing_behind(device, tmp_path):
    """The soak checks the frames, the threads and the cameras' objects."""
    descriptors = [psutil.Process().num_fds() for _ in soak.fleet(tmp_path, 30, rounds=3, device=device)]
    assert descriptors[-1] <= descriptors[0] + soak.SLACK["descriptors"]


def test_cameras_named_by_the_user(streams, keep, wide, tall, caplog):
    door, yard = keep(HttpCamera(wide)), keep(HttpCamera(tall))
    loader = streams({"front door": with_secrets(door.url)})
    assert loader.add(yard.url, name="Hof/Süd") == "Hof/Süd"
    batch = batch_where(loader, {"front door": wide, "Hof/Süd": tall}, lambda batch: len(batch) == 2)
    assert batch.paths == loader.sources == [camera.name for camera in loader.cameras] == ["front door", "Hof/Süd"]

    with pytest.raises(ValueError, match="already named 'front door'"):
        loader.add(yard.url, name="front door")
    door.fault = "down"
    eventually(lambda: "front door (http://127.0.0.1" in caplog.text)
    loader.remove("front door")
    assert (loader.add(yard.url, name="front door"), len(loader)) == ("front door", 2)
    assert "hunter" not in caplog.text


@pytest.mark.parametrize(
    ("name", "error"), [(0, TypeError), (" ", ValueError), ("a\nb", ValueError), ("rtsp://me:hunter2@door", ValueError)]
)
def test_bad_names(wide, name, error):
    with pytest.raises(error, match="name") as caught:
        LoadStreams({name: wide.path}, device="cpu")
    assert "hunter" not in str(caught.value)
