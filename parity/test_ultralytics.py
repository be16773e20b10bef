"""Ultralytics' results, tracks and saved files are the same with our predictor as with its own."""

import collections
import copy
import functools
import gc
import logging
import pickle
import subprocess
import sys
import threading

import cv2
import numpy as np
import pytest
import torch

from harness import corpus, reference
from harness import ultralytics_oracle as oracle
from harness.ultralytics_oracle import COMMON, SIZE
from harness.yolov5_oracle import REPOSITORY, Yolov5
from yolo_dali.loaders.frame import Frame

MODELS = {"detect": "yolo11n", "segment": "yolo11n-seg", "pose": "yolo11n-pose", "obb": "yolo11n-obb"}
OLD_VERSION = REPOSITORY / ".ci/cache/old-ultralytics"
SAVE_ALL = {"save": True, "save_txt": True, "save_conf": True, "save_crop": True}


@pytest.fixture(scope="module")
def predictor(yolov5):
    oracle.go_offline(yolov5)
    from yolo_dali.ultralytics import predictor

    return predictor


@pytest.fixture(scope="module")
def new_model(predictor):
    pictures = [next(corpus.noisy(corpus.SIZE_HW, seed=seed)) for seed in range(4)]
    tuned = functools.cache(lambda task: oracle.tuned(MODELS[task], pictures, SIZE, candidates=6))
    return lambda task="detect": copy.deepcopy(tuned(task))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """In batches of 3, the photos make one batch of a single shape, a mixed one, and a short one."""
    folder = tmp_path_factory.mktemp("media")
    shapes = [corpus.SIZE_HW] * 4 + [(131, 97), (43, 128), (200, 90)]
    for index, size_hw in enumerate(shapes):
        corpus.image(folder / f"photo{index}.{'png' if index == 4 else 'jpg'}", size_hw, seed=index % 4)
    corpus.video(folder / "a.mp4", count=11)
    corpus.video(folder / "b.webm", (208, 160), count=9, codec="vp9", rate=25, seed=1)
    return folder


@pytest.fixture(autouse=True)
def prefetching(predictor, monkeypatch):
    """Batches are loaded on a thread, as they always are on CUDA."""
    monkeypatch.setattr("ultralytics.nn.autobackend.AutoBackend.prefetch", True, raising=False)


@pytest.fixture
def fetches(monkeypatch):
    fetched, fetch = [], Frame.copy
    monkeypatch.setattr(Frame, "copy", lambda frame: fetched.append(frame.shape) or fetch(frame))
    return fetched


def run(model, source, method="predict", **settings):
    """Returns the results, and each batch's log prefixes and input."""
    batches = []

    def watch(predictor):
        inference = type(predictor).inference

        def watched(im):
            batches.append((list(predictor.batch[2]), predictor.dataset.mode, im.stride(), im.clone()))
            return inference(predictor, im)

        predictor.inference = watched

    model.callbacks["on_predict_start"].append(watch)
    try:
        return getattr(model, method)(source, **COMMON | settings), batches
    finally:
        model.callbacks["on_predict_start"].remove(watch)


def assert_same(ours, theirs):
    (results, batches), (expected_results, expected_batches) = ours, theirs
    assert [batch[:3] for batch in batches] == [batch[:3] for batch in expected_batches]
    assert all(torch.equal(a[3], b[3]) for a, b in zip(batches, expected_batches, strict=True))
    assert len(results) == len(expected_results) > 0
    for result, expected in zip(results, expected_results, strict=True):
        assert oracle.same_predictions(result, expected), (oracle.tensors(result), oracle.tensors(expected))
        assert np.array_equal(result.orig_img, expected.orig_img)


def decoders(model):
    return {path.rpartition(".")[2]: used.name for path, used in model.predictor.dataset.reader.decoders.items()}


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(("yolo_dali", "ThreadPoolExecutor"))]


@pytest.mark.parametrize("task", MODELS)
def test_results_tracks_and_saved_files(task, predictor, new_model, folder, card, tmp_path):
    ours, theirs = new_model(task), new_model(task)
    for method, vid_stride in (("predict", 3), ("track", 1)):
        settings = {"method": method, "batch": 3, "vid_stride": vid_stride, **SAVE_ALL}
        out, expected_out = tmp_path / method / "ours", tmp_path / method / "theirs"
        expected = run(theirs, folder, save_dir=str(expected_out), **settings)
        assert_same(run(ours, folder, predictor=predictor(ours), save_dir=str(out), **settings), expected)
        assert files_in(out) == files_in(expected_out)
        assert decoders(ours) == {"jpg": "nvjpeg", "png": "opencv", "mp4": "nvdec", "webm": "nvdec"}

        assert {path.suffix for path in files_in(out)} == {".jpg", ".avi", ".txt"}
        found = [result.obb if task == "obb" else result.boxes for result in expected[0]]
        assert sum(map(len, found)) >= 10
        if method == "track":
            assert sum(boxes.is_track for boxes in found[7:]) >= 6


@pytest.mark.parametrize(
    "settings",
    [
        {"batch": 1, "vid_stride": 4, "max_det": 2},
        {"batch": 8, "vid_stride": 2, "rect": False, "agnostic_nms": True, "iou": 0.1},
        {"batch": 5, "vid_stride": 5, "imgsz": (96, 160), "quantize": 16, "conf": 0.001},
        {"batch": 4, "vid_stride": 5, "conf": 1.0, "classes": 3},
        {"batch": 4, "method": "track", "tracker": "bytetrack.yaml", "vid_stride": 2},
    ],
    ids=str,
)
def test_settings(settings, predictor, new_model, folder, card):
    model = new_model()
    expected = run(model, folder, **settings)
    assert_same(run(model, folder, predictor=predictor(model), **settings), expected)
    assert decoders(model)["mp4"] == "nvdec"
    assert any(map(len, expected[0])) == (settings.get("conf") != 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_crowded_boxes_with_tied_scores(dtype, predictor, new_model, folder, card):
    from ultralytics.models.yolo.detect import DetectionPredictor

    model = new_model()
    model.predict(folder / "a.mp4", predictor=predictor(model), batch=4, vid_stride=3, **COMMON)
    ours, random = model.predictor, torch.Generator().manual_seed(0)
    originals, defaults = ours.batch[1], ours.args
    boxes = torch.rand(len(originals), 4, 400, generator=random) * SIZE
    scores = (torch.rand(len(originals), 80, 400, generator=random) ** 40 * 8).round() / 8
    scores[1] = 0
    raw, image = torch.cat([boxes, scores], 1).to(ours.device, dtype), originals.letterboxes()
    for change in ({}, {"iou": 0.2}, {"classes": [1, 5, 7]}, {"classes": 5}, {"agnostic_nms": True}, {"max_det": 2}):
        ours.args = copy.copy(defaults)
        vars(ours.args).update(change)
        expected = DetectionPredictor.postprocess(ours, raw.clone(), image, list(originals))
        results = ours.postprocess(raw.clone(), image, originals)
        assert [bool(len(result)) for result in results] == [True, False, True], change
        assert all(map(oracle.same_predictions, results, expected)), change


def test_a_model_on_the_cpu(predictor, new_model, folder):
    model, settings = new_model(), {"device": "cpu", "batch": 4, "vid_stride": 4}
    expected = run(model, folder, **settings)
    assert_same(run(model, folder, predictor=predictor(model), **settings), expected)
    assert set(decoders(model).values()) == {"ffmpeg", "opencv"}


def test_odd_files(predictor, new_model, card, tmp_path):
    whole = corpus.image(tmp_path / "whole.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) * 2 // 3])
    (tmp_path / "padded.jpg").write_bytes(corpus.pillow_image(tmp_path / "p.jpg", progressive=True).read_bytes() + b"0")
    head, scan, last = (tmp_path / "p.jpg").read_bytes().rpartition(b"\xff\xda")
    comment = b"\xff\xfe\0\4\xff\xd9"  # It holds the bytes of an end marker.
    (tmp_path / "false-end.jpg").write_bytes(head + comment + scan + last[: len(last) // 2])
    (tmp_path / "empty.png").touch()
    corpus.with_app1(corpus.image(tmp_path / "turned.jpg"), corpus.exif(6))
    cv2.imwrite(str(tmp_path / "deep.png"), next(corpus.noisy((50, 70))).astype(np.uint16) * 251)
    miscounted = corpus.video(tmp_path / "miscounted.avi", count=12, options={"bf": "0"})
    data = bytearray(miscounted.read_bytes())
    data[data.index(b"strh") + 40] = 7  # The stream's length.
    miscounted.write_bytes(data)
    corpus.video(tmp_path / "too-short.mp4", count=1)
    damaged = corpus.video(tmp_path / "damaged.mp4", count=12, options={"bf": "0", "g": "3"})
    data, (offset, size) = bytearray(damaged.read_bytes()), corpus.packet_spans(damaged)[4]
    data[offset : offset + size] = b"\xff" * size
    damaged.write_bytes(data)
    names = sorted(path.name for path in tmp_path.iterdir())
    (listed := tmp_path / "list.csv").write_text(",".join([*names, "whole.jpg"]))

    for vid_stride in (2, 3):
        expected = run(model := new_model(), listed, batch=4, vid_stride=vid_stride)
        frames = collections.Counter(result.path for result in expected[0])
        assert frames[str(miscounted)] == 7 // vid_stride
        assert 0 < frames[str(damaged)] < 12 // vid_stride
        assert_same(run(model, listed, predictor=predictor(model), batch=4, vid_stride=vid_stride), expected)


def test_a_bad_video_is_an_error_at_its_place(predictor, new_model, card, tmp_path):
    corpus.video(tmp_path / "a.mp4", count=3)
    (tmp_path / "b.mp4").write_bytes(b"not a video")
    model = new_model()
    for chosen in (None, predictor(model)):
        results = model.predict(tmp_path, predictor=chosen, stream=True, batch=2, **COMMON)
        assert [next(results).path for _ in range(3)] == [str(tmp_path / "a.mp4")] * 3
        with pytest.raises(FileNotFoundError, match=r"Failed to open video .*b\.mp4"):
            next(results)


def test_originals_are_fetched_once_and_only_when_read(predictor, new_model, folder, card, fetches, tmp_path):
    from ultralytics.engine.results import Results

    model, settings = new_model(), COMMON | {"vid_stride": 3, "batch": 2, "save_txt": True, "save_dir": str(tmp_path)}
    expected = model.predict(folder / "a.mp4", **settings)
    first, second, third = model.predict(folder / "a.mp4", predictor=predictor(model), **settings)
    derived = [first.cpu(), first.numpy(), first.new(), first[:1], first.to("cpu")[0]]
    assert first.summary() == expected[0].summary()
    assert fetches == []

    assert all(isinstance(result, Results) and result.orig_img is first.orig_img for result in derived)
    assert type(first.orig_img) is np.ndarray
    assert len(fetches) == 1
    assert np.array_equal(second.plot(), expected[1].plot())
    pickled = pickle.dumps(third)
    assert b"yolo_dali" not in pickled
    for twin in (pickle.loads(pickled), copy.deepcopy(third)):
        assert oracle.same_predictions(twin, expected[2])
        assert np.array_equal(twin.orig_img, expected[2].orig_img)
    first.orig_img = blank = np.zeros_like(first.orig_img)
    assert first.cpu().orig_img is blank


def test_bytetrack_fetches_no_original(predictor, new_model, folder, card, fetches):
    model, settings, seen = new_model(), {"method": "track", "tracker": "bytetrack.yaml", "batch": 3}, set()
    ours = run(model, folder / "a.mp4", predictor=predictor(model), **settings)
    assert fetches == []
    assert_same(ours, run(new_model(), folder / "a.mp4", **settings))
    assert [result.frame_number for result in ours[0]] == list(range(len(ours[0])))
    assert any(result.boxes.is_track for result in ours[0])

    model.add_callback("on_predict_postprocess_end", lambda its: seen.update(type(r.orig_img) for r in its.results))
    run(model, folder / "a.mp4", predictor=predictor(model), **settings)
    assert seen == {np.ndarray}


def test_each_result_knows_its_frame(predictor, new_model, folder, card):
    model = new_model()
    results = model.track(folder, predictor=predictor(model), batch=3, vid_stride=2, **COMMON)
    expected = [(0, 0.0)] * 7
    for video in ("a.mp4", "b.webm"):
        expected += [(sample.number, sample.seconds) for sample in reference.sampled(folder / video, vid_stride=2)]
    assert [(result.frame_number, result.timestamp) for result in results] == expected
    for twin in (results[-1].cpu(), results[-1][:1], pickle.loads(pickle.dumps(results[-1]))):
        assert (twin.frame_number, twin.timestamp) == (7, 0.28)


def test_kept_results_leave_the_card(predictor, new_model, folder, card, fetches, monkeypatch):
    monkeypatch.setattr("yolo_dali.ultralytics.dataset.default_budget", lambda card: 100_000)
    model, settings = new_model(), COMMON | {"batch": 2}
    assert sum(1 for _ in model.predict(folder / "a.mp4", predictor=predictor(model), stream=True, **settings)) == 11
    assert fetches == []
    gc.collect()  # The loop's last batch may still be waiting for it.
    kept = model.predict(folder / "a.mp4", **settings)
    assert (len(kept), len(fetches)) == (11, 8)


@pytest.mark.parametrize("prefetch", [False, True])
def test_an_abandoned_loop_leaves_no_threads(prefetch, predictor, new_model, folder, card):
    model = new_model()
    gc.collect()
    before = set(our_threads())
    results = model.predict(folder, predictor=predictor(model), stream=True, **COMMON)
    model.predictor.model.prefetch = prefetch
    first = next(results)
    assert set(our_threads()) - before
    del results
    assert not set(our_threads()) - before
    assert np.array_equal(first.orig_img, cv2.imread(first.path))


def test_other_sources_go_to_ultralytics_and_back(predictor, new_model, folder, card, tmp_path, caplog):
    ours, theirs, photo = new_model(), new_model(), folder / "photo0.jpg"
    array, not_files = cv2.imread(str(photo)), "the source is not a file"
    steps = [(photo, ""), (array, not_files), ([str(photo), array], ""), (corpus.image(tmp_path / "a.tif"), ".tif")]
    for index, (source, reason) in enumerate([*steps, (photo, "")]):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "yolo_dali.fallback"):
            assert_same(run(ours, source, predictor=None if index else predictor(ours)), run(theirs, source))
        said = [record.message for record in caplog.records if record.name == "yolo_dali.fallback"]
        assert [reason in line for line in said] == [True] * bool(reason)
        assert hasattr(ours.predictor.dataset, "reader") == (source is photo)
        assert ours.predictor.results[0].frame_number == (0 if source is photo else None)


def test_a_callback_that_may_change_pictures_gets_arrays(predictor, new_model, folder, caplog):
    model = new_model()
    model.add_callback("on_predict_batch_start", lambda predictor: predictor.batch[1][0].fill(0))
    (result,) = model.predict(folder / "photo0.jpg", predictor=predictor(model), **COMMON)
    assert not result.orig_img.any()
    assert "on_predict_batch_start" in caplog.text


def test_other_models_go_to_ultralytics(predictor, new_model, folder, caplog):
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    classifier = YOLO("yolo11n-cls.yaml")
    assert predictor(classifier) is classifier.task_map["classify"]["predictor"]
    assert "ClassificationPredictor" in caplog.text

    grey = new_model()
    grey.model = DetectionModel("yolo11n.yaml", ch=1, verbose=False)
    (result,) = grey.predict(folder / "photo0.jpg", predictor=predictor(grey), **COMMON)
    assert result.orig_img.shape == (*corpus.SIZE_HW, 1)
    assert "channels=1" in caplog.text
    with pytest.raises(TypeError, match="must be an Ultralytics model"):
        predictor("yolo11n.pt")


def test_versions_below_the_floor_are_not_served(predictor, new_model, monkeypatch, caplog):
    from ultralytics.models.yolo.detect import DetectionPredictor

    model = new_model()
    for version in ("8.4.19", "8.4.174"):
        caplog.clear()
        monkeypatch.setattr("ultralytics.__version__", version)
        assert predictor(model) is predictor(model) is DetectionPredictor
        (line,) = caplog.messages
        assert f"Ultralytics 8.4.175 or newer is needed, and this is {version}" in line
        with pytest.raises(ValueError, match="video_codec needs yolo_dali's predictor"):
            predictor(model, video_codec="libx264")


@pytest.mark.skipif(not OLD_VERSION.is_dir(), reason="needs an old Ultralytics")
def test_a_real_old_version_predicts_with_its_own_loader(yolov5, folder, tmp_path):
    code = f"""if True:
        import sys
        sys.path.insert(0, {str(OLD_VERSION)!r})
        import ultralytics
        from yolo_dali.ultralytics import predictor
        assert ultralytics.__file__.startswith(sys.path[0])
        model = ultralytics.YOLO("yolo11n.yaml")
        for _ in range(2):
            results = model.predict(sys.argv[1], predictor=predictor(model), imgsz=32, device="cpu", verbose=False)
        print(len(results), "results from", type(model.predictor).__module__)
    """
    # Another version rewrites the settings, so it gets a folder of its own.
    output = Yolov5(yolov5.root, tmp_path).run("-c", code, folder / "a.mp4")
    assert "11 results from ultralytics.models.yolo.detect.predict" in output
    assert output.count("Ultralytics' own loader is used") == 1


def test_ultralytics_is_optional():
    subprocess.run([sys.executable, "-c", "import sys, yolo_dali; assert 'ultralytics' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("task", "sizes_hw", "settings"),
    [
        ("detect", [corpus.SIZE_HW] * 2, {"method": "track", **SAVE_ALL}),
        ("detect", [corpus.SIZE_HW, (240, 312)], {"vid_stride": 2}),  # Their letterboxes agree, but not their shapes.
        ("segment", [corpus.SIZE_HW, (208, 160)], {"method": "track", "tracker": "bytetrack.yaml", "vid_stride": 2}),
    ],
)
def test_streams(task, sizes_hw, settings, predictor, new_model, card, tmp_path):
    videos = [corpus.video(tmp_path / f"{seed}.mp4", size_hw, seed=seed) for seed, size_hw in enumerate(sizes_hw)]
    (listed := tmp_path / "cameras.streams").write_text(" ".join(map(str, videos)))
    ours, theirs, settings = new_model(task), new_model(task), {"stream_buffer": True, **settings}
    expected = run(theirs, listed, save_dir=str(tmp_path / "theirs"), **settings)
    actual = run(ours, listed, predictor=predictor(ours), save_dir=str(tmp_path / "ours"), **settings)
    assert_same(actual, expected)
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")
    assert [result.frame_number for result in actual[0][::2]] == list(range(0, 8, settings.get("vid_stride", 1)))
    assert {camera.decoder.name for camera in ours.predictor.dataset.reader.cameras} == {"nvdec"}
    assert sum(map(len, expected[0])) > 5
