"""With the work done ahead, Ultralytics' loop gives what it gives alone, whatever the loop does in the meantime."""

import functools
import gc
import itertools
import threading
import weakref

import av
import numpy as np
import pytest
import torch

from harness import corpus
from harness import ultralytics_oracle as oracle
from parity.test_ultralytics import (  # noqa: F401
    COMMON,
    MODELS,
    SAVE_ALL,
    files_in,
    folder,
    new_model,
    our_threads,
    predictor,
)
from yolo_dali import Detector
from yolo_dali.ahead.lookahead import Window
from yolo_dali.cli.main import main
from yolo_dali.detect.model import ModelError

# ruff: noqa: F811  The fixtures are imported.

FRAMES, MIDWAY = 20, 9
TRACKERS = ("tracktrack", "botsort", "bytetrack", "ocsort", "deepocsort", "fasttrack")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A slow pan, so that tracks last, and so that the camera's motion moves them."""
    scene = next(corpus.noisy((corpus.SIZE_HW[0], corpus.SIZE_HW[1] + FRAMES)))
    pictures = [scene[:, left : left + corpus.SIZE_HW[1]].copy() for left in range(FRAMES)]
    return corpus.video(tmp_path_factory.mktemp("pan") / "pan.mp4", images=pictures)


@pytest.fixture(autouse=True)
def short_windows(predictor, monkeypatch):
    monkeypatch.setattr("yolo_dali.ultralytics.inference.MAX_FRAMES", 8)


@pytest.fixture
def motions(predictor, monkeypatch):
    """Lists the thread of each estimate of motion."""
    from ultralytics.trackers.utils.gmc import GMC

    names, estimate = [], GMC.apply_sparseoptflow
    noted = lambda *given: names.append(threading.current_thread().name) or estimate(*given)  # noqa: E731
    monkeypatch.setattr(GMC, "apply_sparseoptflow", noted)
    return names


def looped(model, source, method="predict", meddle=lambda *_: None, **settings):
    """Each result, as it was when it was yielded. `meddle` is the rest of the loop's body."""
    seen = []
    for number, result in enumerate(getattr(model, method)(source, stream=True, **COMMON | settings)):
        tensors = {name: (data.dtype, data.device, data.tolist()) for name, data in oracle.tensors(result).items()}
        seen.append((result.path, tensors))
        meddle(model.predictor, result, number)
    return seen


def boxes_in(seen):
    return sum(len(data[2]) for _, tensors in seen for data in tensors.values())


@pytest.mark.parametrize("task", MODELS)
def test_each_task(task, predictor, new_model, folder, ahead, tmp_path):
    for method in ("predict", "track"):
        outs, model = [tmp_path / method / side for side in ("theirs", "ours")], new_model(task)
        expected = looped(new_model(task), folder, method, save_dir=str(outs[0]), **SAVE_ALL)
        assert looped(model, folder, method, predictor=predictor(model), save_dir=str(outs[1]), **SAVE_ALL) == expected
        assert files_in(outs[1]) == files_in(outs[0])
        assert boxes_in(expected) >= 10
    assert sum(ahead) >= 36


@pytest.mark.parametrize("tracker", TRACKERS)
def test_each_tracker(tracker, predictor, new_model, clip, ahead, motions):
    model, settings = new_model(), {"tracker": f"{tracker}.yaml"}
    expected, follows_motion = looped(new_model(), clip, "track", **settings), bool(motions)
    motions.clear()
    assert looped(model, clip, "track", predictor=predictor(model), **settings) == expected
    assert {name.partition("_")[0] for name in motions} == ({"yolo"} if follows_motion else set())
    assert sum(len(rows[0]) == 7 for _, tensors in expected if (rows := tensors["boxes"][2])) > FRAMES // 2
    assert sum(ahead) == FRAMES - 2


def test_only_the_tracker_is_kept_to_one_of_torchs_threads(predictor, new_model, clip, ahead, monkeypatch, request):
    from ultralytics.utils import metrics

    in_tracker, in_loop, overlaps, model = set(), set(), metrics.box_iou, new_model()
    monkeypatch.setattr(metrics, "box_iou", lambda *boxes: in_tracker.add(torch.get_num_threads()) or overlaps(*boxes))
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    model.add_callback("on_predict_start", lambda _: torch.set_num_threads(2))
    looped(model, clip, "track", lambda *_: in_loop.add(torch.get_num_threads()), predictor=predictor(model))
    assert (in_tracker, in_loop) == ({1}, {2})


def test_a_tracker_that_takes_features_from_a_hook(predictor, new_model, clip, ahead, tmp_path):
    from ultralytics.utils.checks import check_yaml

    with open(check_yaml("botsort.yaml")) as stock:
        (tracker := tmp_path / "reid.yaml").write_text(stock.read().replace("with_reid: False", "with_reid: True"))
    model, expected = new_model(), looped(new_model(), clip, "track", tracker=str(tracker))
    assert looped(model, clip, "track", predictor=predictor(model), tracker=str(tracker)) == expected
    assert ahead == [False] * FRAMES


def changes_a_threshold(own, result):
    own.args.conf, own.args.iou = 0.5, 0.2


def edits_a_weight(own, result):
    own.model.model.model[-1].cv2[0][-1].bias.data[:3] += 1
    own.model.model.model[0].conv.weight.data[0] *= 1.5


def hooks_the_model(own, result):
    own.model.model.model[2].register_forward_hook(lambda layer, given, features: features * 1.05)


def edits_the_input(own, result):
    preprocess = own.preprocess
    own.preprocess = lambda pictures: preprocess(pictures).mul_(0.9)


def edits_the_predictions(own, result):
    inference = own.inference
    own.inference = lambda image: [outputs[0].mul_(0.9) for outputs in [inference(image)]]


def augments(own, result):
    own.args.augment = True


def resets_the_tracker(own, result):
    own.trackers[0].gmc.reset_params()


def changes_the_motions_settings(own, result):
    own.trackers[0].gmc.feature_params["maxCorners"] = 12


def draws_before_the_tracker(own, result):
    def draw(its):
        its.results[0].orig_img[:, ::2] = its.results[0].orig_img[::-1, ::2]

    own.callbacks["on_predict_postprocess_end"].insert(0, draw)


@pytest.mark.parametrize(
    ("method", "change"),
    [
        *itertools.product(
            ["predict"],
            [changes_a_threshold, edits_a_weight, hooks_the_model, edits_the_input, edits_the_predictions, augments],
        ),
        *itertools.product(
            ["track"], [changes_a_threshold, resets_the_tracker, changes_the_motions_settings, draws_before_the_tracker]
        ),
    ],
)
def test_a_change_in_mid_video_holds_from_the_next_frame(method, change, predictor, new_model, clip, ahead):
    def meddle(own, result, number):
        if number == MIDWAY:
            change(own, result)

    model, expected = new_model(), looped(new_model(), clip, method, meddle)
    assert looped(model, clip, method, meddle, predictor=predictor(model)) == expected
    assert expected[MIDWAY + 1 :] != looped(new_model(), clip, method)[MIDWAY + 1 :]
    assert all(ahead[2:MIDWAY])


def test_what_the_loop_does_to_a_result_is_not_saved_or_tracked(predictor, new_model, clip, ahead, tmp_path):
    drawn = {"theirs": [], "ours": []}

    def run(side, model, **settings):
        def meddle(own, result, number):
            if number % 4 == 0:
                drawn[side].append(own.plotted_img.copy())
                own.plotted_img[:] = 0
            with torch.inference_mode():
                result.orig_img[:], result.boxes.data[:] = 0, 0

        return looped(model, clip, "track", meddle, save=True, save_dir=str(tmp_path / side), **settings)

    model = new_model()
    assert run("ours", model, predictor=predictor(model)) == run("theirs", new_model())
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs") != {}
    assert np.array_equal(drawn["ours"], drawn["theirs"])


def test_callbacks_come_in_order_and_an_error_at_its_place(predictor, new_model, ahead, tmp_path):
    corpus.video(tmp_path / "a.mp4", count=11)
    (tmp_path / "b.mp4").write_bytes(b"not a video")

    def events(model, **settings):
        seen = []
        for event in ("start", "postprocess_end", "batch_end", "end"):
            model.add_callback(f"on_predict_{event}", lambda its, e=event: seen.append((e, its.seen, its.device)))
        with pytest.raises(FileNotFoundError, match=r"b\.mp4"):
            looped(model, tmp_path, meddle=lambda own, *_: seen.append(own.dataset.frame), **settings)
        return seen

    model = new_model()
    assert events(model, predictor=predictor(model)) == events(new_model())
    assert sum(ahead) == 9


def test_a_break_frees_everything_and_ends_the_video(predictor, new_model, clip, ahead, tmp_path, monkeypatch):
    windows, start, model, before = weakref.WeakSet(), Window.__init__, new_model(), set(our_threads())
    monkeypatch.setattr(Window, "__init__", lambda own, *given: windows.add(own) or start(own, *given))
    for result in model.track(
        clip, predictor=predictor(model), stream=True, save=True, save_dir=str(tmp_path), **COMMON
    ):
        if result.frame_number == 4:
            assert windows
            break
    gc.collect()
    assert (set(windows), set(our_threads()) - before) == (set(), set())
    with av.open(tmp_path / "pan.avi") as container:
        assert container.streams.video[0].frames == 5


def test_h264_at_true_times(predictor, new_model, card, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "abcd":
        corpus.video(tmp_path / f"in/{name}.mp4", count=4, times=[0, 1, 2, 30], options={"bf": "0"})
    model, settings = new_model(), COMMON | {"save": True}
    settings["predictor"] = predictor(model, video_codec="libx264")
    results = model.predict(tmp_path / "in", save_dir=str(tmp_path / "out"), **settings)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [f"{name}.mp4" for name in "abcd"]
    with av.open(tmp_path / "out/d.mp4") as container:
        frames = list(container.decode(video=0))
    assert [round(frame.time * 30) for frame in frames] == [0, 1, 2, 30]
    for frame, result in zip(frames, results[-4:], strict=True):
        errors = [
            np.abs(frame.to_ndarray(format="bgr24") - each.astype(int)).mean()
            for each in (result.plot(), result.orig_img)
        ]
        assert errors[0] <= errors[1]
    with pytest.raises(ValueError, match="would replace its source"):
        model.predict(tmp_path / "in", save_dir=str(tmp_path / "in"), **settings)


@pytest.mark.parametrize("codec", [None, "libx264"])
def test_cameras_motions_run_side_by_side(codec, predictor, new_model, clip, ahead, motions, tmp_path):
    (listed := tmp_path / "cameras.streams").write_text(f"{clip} {corpus.video(tmp_path / 'other.mp4', count=FRAMES)}")
    model, settings = new_model(), {"stream_buffer": True, "save": True}
    expected = looped(new_model(), listed, "track", save_dir=str(tmp_path / "theirs"), **settings)
    motions.clear()
    ours = predictor(model, video_codec=codec)
    assert looped(model, listed, "track", predictor=ours, save_dir=str(tmp_path / "ours"), **settings) == expected
    assert {name.partition("_")[0] for name in motions} == {"yolo"}
    if codec:
        assert [len(list(av.open(path).decode(video=0))) for path in (tmp_path / "ours").glob("*.mp4")] == [FRAMES] * 2
    else:
        assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs") != {}


@pytest.mark.parametrize(("name", "half"), [("yolo11n", False), ("yolo11n", True), ("yolo26n", False)])
def test_the_detector_gives_predicts_boxes(name, half, predictor, new_model, folder, card, tmp_path):
    from ultralytics import YOLO

    model = new_model() if name == "yolo11n" else YOLO(f"{name}.yaml")
    thresholds = [None] if name == "yolo11n" else [1e-6]
    torch.save({"model": model.model, "train_args": {"imgsz": 96}}, weights := tmp_path / "best.pt")
    settings = {"device": COMMON["device"], "verbose": False, "quantize": 16 if half else None, "conf": thresholds[0]}
    expected = [result.boxes.data.tolist() for result in YOLO(weights).predict(folder, **settings)]
    expected = expected[:-9]  # YOLOv5's formats lack WebM.
    for given in (weights, YOLO(weights)):
        found = list(Detector(given, None, *thresholds, half=half)(folder, originals=True))
        assert [each.boxes.tolist() for each in found] == expected
    assert sum(map(len, expected)) > 20
    assert found[0].plot().shape == (*corpus.SIZE_HW, 3)


def test_the_commands_need_no_yolov5(predictor, new_model, folder, card, tmp_path, monkeypatch):
    from yolo_dali.triton.repository import Settings
    from yolo_dali.triton.service import Service

    monkeypatch.setattr("yolo_dali.detect.yolov5._holds_yolov5", lambda root: False)
    monkeypatch.setattr("gc.freeze", lambda: None)
    torch.save({"model": new_model().model, "train_args": {"imgsz": 128}}, weights := tmp_path / "best.pt")
    boxes = [row for found in Detector(weights)(folder / "a.mp4") for row in found.boxes.tolist()]
    flags = ["--weights", str(weights), "--source", str(folder / "a.mp4"), "--project", str(tmp_path)]
    assert main(["detect", *flags, "--save-txt", "--save-crop", "--save-json"]) == 0
    table = np.loadtxt(tmp_path / "exp/detections.csv", delimiter=",", skiprows=1, usecols=[6, 7, 8, 9, 5, 3])
    assert [[f"{x:g}" for x in row] for row in table] == [[f"{x:g}" for x in row] for row in boxes] != []
    assert main(["triton", str(tmp_path), "--weights", str(weights)]) == 0
    service = Service(Settings([128, 128], 64, weights=str(weights)), None)
    assert service.answer({}, (folder / "a.mp4").read_bytes())["boxes"].tolist() == boxes
    service.close()
    with pytest.raises(ModelError, match=r"yolo_dali\.ultralytics\.predictor"):
        Detector(new_model("pose"))
