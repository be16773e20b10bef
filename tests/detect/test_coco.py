"""detections.json, as the tools that take it read it."""

import json
import tracemalloc
from pathlib import Path

import cv2
import pytest

from harness import corpus
from tests.detect import spots
from yolo_dali.detect.results import record, tables
from yolo_dali.detect.results.record import Entry, Record
from yolo_dali.detect.results.tables import DETECTIONS


@pytest.fixture
def dataset(spotting):
    Path("in/deep").mkdir(parents=True)
    cv2.imwrite("in/deep/two.png", spots.picture((48, 64), [(8, 8, 0), (40, 24, 1)]))
    cv2.imwrite("in/empty.png", spots.picture((64, 32), []))
    corpus.video("in/v.mkv", (48, 64), images=[spots.picture((48, 64), [(16, 16, 2)] * (n == 1)) for n in range(3)])
    spotting.ours("--source in/** --nosave --save-json")
    return "ours/exp/detections.json"


def test_pycocotools(dataset):
    loaded = pytest.importorskip("pycocotools.coco").COCO(dataset)
    images = {image["file_name"]: image for image in loaded.imgs.values()}
    assert {name: (image["width"], image["height"]) for name, image in images.items()} == {
        "deep/two.png": (64, 48), "v.mkv#1": (64, 48), "empty.png": (32, 64),
    }  # fmt: skip
    boxes = {
        name: sorted((box["category_id"], box["bbox"]) for box in loaded.imgToAnns[image["id"]])
        for name, image in images.items()
    }
    assert boxes == {
        "deep/two.png": [(0, [0, 0, 24, 24]), (1, [32, 16, 24, 24])],
        "v.mkv#1": [(2, [8, 8, 24, 24])],
        "empty.png": [],
    }
    assert (images["v.mkv#1"]["frame"], loaded.cats[1]["name"]) == (1, "=green")
    assert len(loaded.loadRes(list(loaded.anns.values())).anns) == 3


def test_supervision(dataset):
    loaded = pytest.importorskip("supervision").DetectionDataset.from_coco("in", dataset)
    assert (loaded.classes, len(loaded)) == (["person", "=green", "blue"], 3)
    _, image, found = next(loaded[index] for index, path in enumerate(loaded.image_paths) if "two" in path)
    assert (image.shape, sorted(found.xyxy.tolist())) == ((48, 64, 3), [[0, 0, 24, 24], [32, 16, 56, 40]])


def test_the_record_shows_the_empty_pictures(dataset):
    entries = Record(Path("ours/exp")).finished.values()
    assert [(entry.name, entry.width, entry.height, entry.boxes) for entry in entries] == [
        ("two.png", 64, 48, 2), ("empty.png", 32, 64, 0), ("v.mkv", 64, 48, 1),
    ]  # fmt: skip


def test_its_memory_does_not_grow_with_the_frames(tmp_path):
    entry = Entry("/v.mp4", True, status="done", width=64, height=48)
    record.add(tmp_path, [record.run_line({}, None, None, False), entry.line()])
    DETECTIONS.append(tmp_path, b"".join(b"/v.mp4,%d,0.1,0,person,0.9,1,2,3,4\r\n" % frame for frame in range(20_000)))
    tracemalloc.start()
    try:
        tables.write_coco(tmp_path, Record(tmp_path), {0: "person"})
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert len(json.loads((tmp_path / tables.COCO_NAME).read_text())["annotations"]) == 20_000
