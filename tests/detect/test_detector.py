"""`Detector` on each kind of source, and on a card with little room."""

import itertools
import pickle

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from harness import corpus, reference
from harness.compare import assert_same_bytes
from tests.detect import spots
from tests.live import servers
from tests.support import our_threads
from yolo_dali import Detector
from yolo_dali.detect import detector as detecting
from yolo_dali.detect.model import ModelError
from yolo_dali.inference.nms import Suppression


@pytest.fixture
def detector(runs):
    return Detector(runs.yolov5.weights(), 320, yolov5=runs.yolov5.root)


def boxes_of(results):
    return [found.boxes.tolist() for found in results]


def test_bytes_arrays_and_spans(detector, source):
    clip = source / "wide.mp4"
    expected, frames = list(detector(clip)), reference.frames(clip)
    assert boxes_of(detector(clip.read_bytes())) == boxes_of(detector(frames)) == boxes_of(expected)
    assert all(found.boxes.shape[1:] == (6,) for found in expected)
    assert sum(len(found.boxes) for found in expected) > 9
    picked = [(found.frame_number, found.timestamp) for found in detector(clip, interval=0.1, end=0.25)]
    assert picked == [(0, 0), (3, 0.1), (6, 0.2)]


def test_a_loaded_model(detector, runs, source):
    model = runs.yolov5.module("models.common").DetectMultiBackend(str(runs.yolov5.weights()), detector.device)
    assert boxes_of(Detector(model, 320)(source / "a.jpg")) == boxes_of(detector(source / "a.jpg"))


def test_originals_are_kept_only_on_request(detector, source):
    frames = reference.frames(clip := source / "wider.mkv")
    first, second, *_ = (found for found in detector(clip) if found.frame_number or found.original is not None)
    assert_same_bytes(first.original, frames[0])
    with pytest.raises(RuntimeError, match="originals=True"):
        _ = second.original
    assert_same_bytes(np.stack([found.original for found in list(detector(clip, originals=True))]), np.stack(frames))


def test_a_camera(detector, tmp_path):
    footage = servers.Footage(tmp_path / "f.mp4", (180, 320), 15)
    expected, camera = boxes_of(detector(footage.path)), servers.HttpCamera(footage)
    try:
        with detector([camera.url]) as results:
            for found in itertools.islice(results, 5):
                assert found.boxes.tolist() == expected[footage.number_of(found.original)]
    finally:
        camera.close()


def test_an_error_comes_after_the_results_before_it(detector, tmp_path):
    for index in range(5):
        corpus.image(tmp_path / f"{index}.jpg", (64, 96 + 200 * (index % 2)))
    (tmp_path / "5.jpg").write_text("no picture")
    seen = []
    with pytest.raises(AssertionError, match=r"5\.jpg"):
        seen.extend(found.path for found in detector(tmp_path))
    assert seen == [str(tmp_path / f"{index}.jpg") for index in range(5)]
    assert not our_threads()
    assert len(list(results := detector(tmp_path, on_error="skip"))) == 5
    assert list(results.skipped) == [str(tmp_path / "5.jpg")]


@pytest.mark.parametrize(("owner", "step"), [(detecting, "scaled"), (Suppression, "__call__")])
def test_batches_shrink_when_memory_runs_out(detector, source, monkeypatch, owner, step):
    expected, work, room = boxes_of(detector(source)), getattr(owner, step), 1

    def cramped(*given):
        if len(next(each for each in given if isinstance(each, torch.Tensor))) > room:
            raise torch.cuda.OutOfMemoryError
        return work(*given)

    monkeypatch.setattr(owner, step, cramped)
    assert boxes_of(detector(source)) == expected
    room = 0
    with pytest.raises(ModelError, match="too little free memory"):
        list(detector(source))


@pytest.mark.parametrize(
    ("name", "value"), [("conf_thres", 25), ("max_det", -1), ("classes", ["dog"]), ("img_size", 0)]
)
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=name):
        Detector("never loaded.pt", **{name: value})


def test_a_hub_models_settings_hold_unless_the_caller_gives_others(runs, source):
    common, weights = runs.yolov5.module("models.common"), runs.yolov5.weights()
    plain, clip = Detector(weights, 320, 0.1), source / "wide.mp4"
    hub = common.AutoShape(common.DetectMultiBackend(str(weights), plain.device))
    classes = sorted({int(kind) for found in plain(clip) for kind in found.boxes[:, 5]})[::2]
    hub.conf, hub.iou, hub.classes, hub.agnostic, hub.max_det = 0.1, 0.2, classes, True, 3
    expected = boxes_of(Detector(weights, 320, 0.1, 0.2, 3, classes=classes, agnostic_nms=True)(clip))
    assert boxes_of(Detector(hub, 320)(clip)) == expected != boxes_of(plain(clip))
    assert max(map(len, expected)) == 3
    given = Detector(hub, 320, iou_thres=0.45, max_det=1000, classes=range(80), agnostic_nms=False)
    assert boxes_of(given(clip)) == boxes_of(plain(clip))


def test_a_call_cannot_change_the_letterbox(detector, source):
    with pytest.raises(TypeError, match="auto follows from the Detector and its model"):
        detector(source, auto=False)


def test_a_list_keeps_its_order(detector, tmp_path):
    paths = [
        corpus.image(tmp_path / name, (64, width)) for name, width in (("c.jpg", 96), ("a.jpg", 300), ("b.png", 96))
    ]
    paths = [paths[0], corpus.video(tmp_path / "v.mp4", count=1), *paths[1:], paths[0]]
    assert [found.path for found in detector(paths)] == list(map(str, paths))


def test_pil_images(detector, source, tmp_path):
    path = corpus.with_app1(corpus.image(tmp_path / "turned.jpg"), corpus.exif(6))
    grey = corpus.image(tmp_path / "grey.png", grey=True)
    with Image.open(path) as turned, Image.open(grey) as plain:
        for found, file in zip(detector([turned, plain]), [path, grey], strict=True):
            assert_same_bytes(found.original, cv2.imread(str(file)))
        assert boxes_of(detector(turned)) == boxes_of(detector(path))
    with pytest.raises(ValueError, match="mode I;16"):
        detector(Image.new("I;16", (8, 8)))


@pytest.mark.parametrize("setting", ["interval", "vid_stride", "intreval"])
def test_the_screen_refuses_what_it_would_ignore(detector, setting):
    with pytest.raises(ValueError, match=f"`screen` does not take {setting}"):
        detector("screen", **{setting: 2})


def test_a_founds_columns_and_picture(detector, runs, source):
    saved = runs.ours(f"--source {source}/c.png --line-thickness 1")["exp/c.png"]
    (found,) = detector(source / "c.png", originals=True)
    assert len(found.boxes)
    assert np.array_equal(np.column_stack([found.xyxy, found.confidence, found.class_id]), found.boxes)
    assert (found.class_id.dtype.kind, found.names) == ("i", detector.names)
    assert_same_bytes(found.plot(line_thickness=1), cv2.imdecode(np.frombuffer(saved, np.uint8), cv2.IMREAD_COLOR))
    assert_same_bytes(found.original, cv2.imread(str(source / "c.png")))
    assert b"yolov5" not in (pickled := pickle.dumps(found))
    assert np.array_equal(pickle.loads(pickled).boxes, found.boxes)


def test_a_region_gives_the_boxes_of_its_pixels(detector, source):
    frames = reference.frames(source / "wide.mp4")
    alone = [found.boxes + ([100, 40] * 2 + [0, 0]) for found in detector([frame[40:300, 100:500] for frame in frames])]
    found = list(detector(source / "wide.mp4", crops=[(100, 40, 500, 300)]))
    assert boxes_of(found) == [boxes.tolist() for boxes in alone] != [[]] * len(frames)
    assert {each.size_hw for each in found} == {(360, 640)}


@pytest.mark.parametrize("is_camera", [False, True])
def test_tiles_give_each_thing_once(runs, tmp_path, is_camera):
    """The tiles differ in shape, so that a frame's lie in several batches. The second spot is in two of them."""
    frame = spots.picture((64, 160), [(8, 8, 0), (40, 24, 1), (136, 24, 0)])
    path = corpus.video(tmp_path / "v.mp4", (64, 160), images=[frame] * 5)
    detector = Detector(
        spots.Spots(), 64, yolov5=runs.yolov5.root, crops=[(0, 0, 64, 64), (32, 0, 96, 64), (96, 8, 160, 40)]
    )
    results = list(detector({"one": path, "two": path}, buffer=True) if is_camera else detector([path, path]))
    assert sorted(found.frame_number for found in results) == sorted([*range(5)] * 2)
    for found in results:
        assert sorted(found.xyxy.tolist()) == [[0, 0, 24, 24], [32, 16, 56, 40], [128, 16, 152, 40]]
