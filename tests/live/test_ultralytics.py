"""Ultralytics on cameras that fail. parity/test_ultralytics.py compares it with its own loader on those that do not."""

import collections
import contextlib
import time

import pytest
import torch

from harness import corpus
from harness import ultralytics_oracle as oracle
from harness.ultralytics_oracle import COMMON, SIZE
from tests.live.servers import Footage, HttpCamera
from tests.support import eventually


@pytest.fixture(scope="module")
def footages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("footage")
    return {"door": Footage(folder / "door.mp4"), "yard": Footage(folder / "yard.mp4", options={"crf": "35"})}


@pytest.fixture
def model(yolov5, footages):
    oracle.go_offline(yolov5)
    return oracle.tuned("yolo11n", footages["door"].frames[::20], SIZE, candidates=6)


@pytest.fixture
def ours(model):
    from yolo_dali.ultralytics import predictor

    return COMMON | {"predictor": predictor(model), "stream": True}


def test_an_outage_leaves_each_camera_its_own_tracker_and_files(model, ours, footages, keep, card, tmp_path):
    door, yard = (keep(HttpCamera(footage)) for footage in footages.values())
    seen, fed, began = collections.defaultdict(list), collections.defaultdict(list), time.time()

    def watch_trackers(predictor):
        def watched(camera, update):
            return lambda boxes, image, **more: fed[camera].append(image) or update(boxes, image, **more)

        for camera, tracker in zip(footages, predictor.trackers, strict=True):
            tracker.update = watched(camera, tracker.update)

    results = model.track({"door": door.url, "yard": yard.url}, save_txt=True, save_dir=str(tmp_path), **ours)
    model.add_callback("on_predict_start", watch_trackers)
    order = ""
    for result in results:
        seen[result.path].append(result)
        order += result.path[0]
        if len(order) == 6:
            door.fault = "down"
        if order.endswith("y" * 6):
            door.fault = None
        if order.partition("y" * 6)[2].count("d") == 3:
            break
        assert time.time() < began + 60, order
    results.close()

    assert [camera.reconnects for camera in model.predictor.dataset.reader.cameras] == [1, 0]
    for name, own in seen.items():
        numbers, times = [result.frame_number for result in own], [result.timestamp for result in own]
        assert numbers == sorted(set(numbers))
        assert [began, *times] == sorted([began, *times])
        assert all(footages[name].number_of(result.orig_img) >= 0 for result in own)
        assert all(image is result.orig_img for image, result in zip(fed[name], own, strict=False))
        assert len(fed[name]) - len(own) in (0, 1)  # The loop may leave in mid-batch.
    saved = collections.Counter(path.name.partition("_")[0] for path in tmp_path.glob("labels/*.txt"))
    assert set(saved) == {"door", "yard"}
    assert all(saved[name] - sum(map(bool, own)) in (0, 1) for name, own in seen.items())


def test_a_camera_gets_the_same_results_while_another_is_down(model, ours, footages, keep, card):
    door, yard = (keep(HttpCamera(footage)) for footage in footages.values())
    results = model.predict({"door": door.url, "yard": yard.url}, **ours)
    next(results)
    door.fault = "down"
    alone = next(result for result in results if model.predictor.batch[0] == ["yard"] and len(result))
    results.close()
    expected = model.predict([footages["door"].frames[0], alone.orig_img], **COMMON)[1]
    assert torch.equal(alone.boxes.data, expected.boxes.data)


def test_a_camera_that_is_down_at_the_start(model, ours, footages, keep):
    (camera := keep(HttpCamera(footages["door"]))).fault = "down"
    with pytest.raises(ConnectionError, match=r"Failed to open http://127\.0\.0\.1.*5XX") as caught:
        next(model.predict(camera.url.replace("//", "//admin:hunter2@"), **ours))
    assert "hunter" not in str(caught.value)


def test_cameras_that_need_ultralytics_own_loader(model, ours, tmp_path, caplog):
    (listed := tmp_path / "cameras.streams").write_text(str(corpus.video(tmp_path / "a.mp4", count=2)))
    assert len(list(model.predict(listed, embed=[5], stream_buffer=True, **ours))) == 2
    assert "embed and visualize" in caplog.text
    with pytest.raises(ValueError, match="named cameras need yolo_dali's loader"):
        next(model.predict({"door": tmp_path / "a.mp4"}, embed=[5], **ours))


def test_motion_is_followed_after_a_camera_returns_at_another_size(model, ours, footages, tall, keep, monkeypatch):
    from ultralytics.utils import LOGGER

    camera, warnings, shapes = keep(HttpCamera(footages["door"])), [], []
    monkeypatch.setattr(LOGGER, "warning", warnings.append)
    with contextlib.closing(model.track(camera.url, **ours)) as results:
        for result in results:
            shapes.append(result.orig_shape)
            if len(shapes) == 3:
                camera.footage, camera.fault = tall, "down"
                eventually(lambda: not model.predictor.dataset.reader.cameras[0].connected)
                camera.fault = None
            if shapes.count((280, 192)) == 4:
                break
    assert model.predictor.trackers[0].gmc.prevFrame.shape == (140, 96)
    assert [text for text in warnings if "GMC" in text] == []


def test_a_camera_that_is_down_at_the_start_joins_later(model, ours, footages, keep, card):
    from yolo_dali.ultralytics import predictor

    door, yard = (keep(HttpCamera(footage)) for footage in footages.values())
    door.fault, order, began = "down", [], time.time()
    settings = ours | {"predictor": predictor(model, on_error="retry")}
    with contextlib.closing(model.track({"door": door.url, "yard": yard.url}, **settings)) as results:
        while order.count("door") < 2:
            order.append((result := next(results)).path)
            assert footages[result.path].number_of(result.orig_img) >= 0
            door.fault = "down" if len(order) < 3 else None
            assert time.time() < began + 60, order
    assert order[:3] == ["yard"] * 3
    assert [tracker.frame_id > 0 for tracker in model.predictor.trackers] == [True, True]
