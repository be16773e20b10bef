"""`yolo-dali detect` writes the labels, crops and pictures that detect.py writes."""

import collections
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import reference
from harness.compare import assert_same_bytes
from harness.detect_runs import comparable, lines
from yolo_dali import Detector, LoadImages
from yolo_dali.cli.main import main
from yolo_dali.encode.movie import Movie

ON_GPU = torch.cuda.is_available()
EVEN_CLASSES = " ".join(map(str, range(0, 80, 2)))
# The package's detect.py is older than these two flags. This gives it their effect.
LATER_FLAGS = (
    ("xyxy2xywh(torch.tensor(xyxy).view(1, 4)) / gn", "torch.tensor(xyxy).view(1, 4) / gn"),
    (
        "if save_txt:  # Write to file",
        "table = save_dir / 'predictions.csv'; "
        "table.exists() or table.write_bytes(b'Image Name,Prediction,Confidence\\r\\n'); "
        "table.write_bytes(table.read_bytes() + f'{p.name},{names[int(cls)]},{float(conf):.2f}\\r\\n'.encode())\n"
        "                    if save_txt:",
    ),
)


@pytest.mark.parametrize("precision", ["", pytest.param("--half", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "flags",
    [
        "--save-txt --save-conf --save-crop --max-det 4 --vid-stride 2",
        f"--save-txt --classes {EVEN_CLASSES} --agnostic-nms --iou-thres 0.2 --hide-conf --line-thickness 1",
        "--save-txt --save-conf --nosave --conf-thres 0.1 --imgsz 250 320",
    ],
    ids=["crops", "filters", "labels"],
)
def test_the_folders_are_identical(runs, flags, precision, caplog):
    files = runs.assert_alike(f"{flags} {precision}")
    assert ("exp/turned.mp4" in files) == ("--nosave" not in flags)
    assert any(name.startswith("exp/crops/") for name in files) == ("--save-crop" in flags)
    assert "The model is called frame by frame" not in caplog.text
    assert "NMS runs" not in caplog.text
    assert "mp4 is decoded by OpenCV" not in caplog.text


@pytest.mark.parametrize("precision", ["", pytest.param("--half", marks=pytest.mark.gpu)])
def test_corners_and_the_table(runs, precision):
    flags, later, script = (
        f"--save-txt --nosave {precision}",
        " --save-format 1 --save-csv",
        runs.yolov5.script("detect"),
    )
    if "--save-format" in (text := script.read_text("utf-8")):
        theirs = runs.theirs(flags + later)
    else:
        for old, new in LATER_FLAGS:
            assert old in text
            text = text.replace(old, new)
        (edited := runs.folder / "edited.py").write_text(text, "utf-8")
        theirs = runs.theirs(f"{flags} --data {script.parent / 'data/coco128.yaml'}", edited)
    assert comparable(runs.ours(flags + later)) == theirs
    assert theirs["exp/predictions.csv"].count(b"\n") == lines(theirs) + 1 > 20


def test_the_encoder_gets_detect_pys_frames(runs, monkeypatch):
    ours, theirs, stretch = [], [], Movie.stretch
    writer = type("Writer", (), {"__init__": lambda *_: None, "write": lambda _, im: theirs.append(im.copy())})
    monkeypatch.setattr(
        Movie, "stretch", lambda self, times, drawn: stretch(self, times, (ours.append(p) or p for p in drawn))
    )
    monkeypatch.setattr("cv2.VideoWriter", writer)
    for side in (runs.ours, runs.theirs):
        side(f"--source {runs.source / 'wide.mp4'}")
    assert_same_bytes(np.stack(ours), np.stack(theirs))
    assert (ours[0] != reference.frames(runs.source / "wide.mp4")[0]).any()


def test_crops_of_like_names_and_a_second_run(runs, source):
    for name in ("a", "a2", "a3"):
        shutil.copy(source / "a.jpg", f"{name}.jpg")
    files = runs.assert_alike("--source a*.jpg --save-txt --save-crop --conf-thres 0.05", least_lines=8)
    assert any(name.endswith("/a22.jpg") for name in files)
    files = runs.assert_alike(f"--source {source / 'a.jpg'} --save-txt --augment --hide-labels", least_lines=8)
    assert "exp2/a.jpg" in files


def test_the_detector_finds_detect_pys_boxes(runs, source):
    runs.patch.setattr("yolo_dali.detect.detector.CPU_BATCH", 2)
    theirs = runs.theirs("--save-txt --save-conf --nosave")
    detector, counts = Detector(runs.yolov5.weights(), 320, yolov5=runs.yolov5.root), collections.Counter()
    results = list(detector(source))
    assert [found.path for found in results] == [item[0] for item in LoadImages(source, 32)]
    for found in results:
        counts[stem := Path(found.path).stem] += 1
        label = theirs.pop(f"exp/labels/{stem}{f'_{counts[stem]}' if found.fps else ''}.txt", b"")
        rows = np.array(label.split(), float).reshape(-1, 6)[::-1]
        centres, sizes = rows[:, 1:3] * found.size_hw[::-1], rows[:, 3:5] * found.size_hw[::-1]
        assert np.array_equal(found.boxes[:, :4], np.hstack([centres - sizes / 2, centres + sizes / 2]).round())
        assert [(f"{score:g}", kind) for score, kind in found.boxes[:, 4:].tolist()] == [
            (f"{r[5]:g}", r[0]) for r in rows
        ]
    assert not any(theirs.values())


def test_an_exported_model(runs):
    model = torch.load(runs.yolov5.weights(), "cuda" if ON_GPU else "cpu", weights_only=False)["model"]
    model.model[-1].export = True
    with warnings.catch_warnings(action="ignore"):
        image = next(model.parameters()).new_zeros(1, 3, 320, 320)
        torch.jit.trace(model, image, check_trace=False).save("model.torchscript")
    with torch.jit.optimized_execution(False):  # Its fuser needs a compiler for the card.
        runs.assert_alike(f"--weights {runs.folder}/model.torchscript --save-txt --save-conf --nosave --vid-stride 3")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--visualize", "--visualize is not supported"),
        ("--update", "--update is not supported"),
        ("--conf-thres 25", "--conf-thres must be from 0 to 1"),
        ("--imgsz 1 2 3", "--imgsz must be"),
        ("--interval 1 --vid-stride 2", "not both"),
        ("--start 2 --end 1", "cannot lie before start"),
        ("--yolov5 .", "is not a YOLOv5 checkout"),
    ],
)
def test_refusals(flags, message, capsys):
    assert main(["detect", *flags.split()]) == 2
    assert message in capsys.readouterr().err
