"""Fixtures that run `yolo-dali detect` and detect.py on the same files, and compare their folders of results."""

import runpy
import sys

import pytest
import torch

from harness import corpus
from yolo_dali.cli.main import main
from yolo_dali.inference import replay


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    corpus.video(folder / "wide.mp4", (360, 640), 45 if torch.cuda.is_available() else 9)
    corpus.video(folder / "turned.mov", (240, 426), 6, "hevc", matrix=(90, False), seed=1)
    corpus.video(folder / "wider.mkv", (182, 322), 4, rate=12, seed=2)
    for seed, (name, size_hw) in enumerate([("a.jpg", (427, 640)), ("b.jpg", (214, 320)), ("c.png", (300, 250))]):
        corpus.image(folder / name, size_hw, seed=seed)
    corpus.image(folder / "d.v2.tif", (97, 131))
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def comparable(files):
    """The record is ours alone, and so is the way in which videos are encoded."""
    return {name: name.endswith(".mp4") or data for name, data in files.items() if not name.endswith("record.jsonl")}


def lines(files):
    return sum(data.count(b"\n") for name, data in files.items() if name.endswith(".txt"))


class Runs:
    def __init__(self, yolov5, source, folder, patch):
        self.yolov5, self.source, self.folder, self.patch = yolov5, source, folder, patch

    def flags(self, side, more):
        given = ["--weights", self.yolov5.weights(), "--source", self.source, "--project", self.folder / side]
        return [*map(str, given), "--imgsz", "320", *more.split()]

    def theirs(self, flags, script=None):
        self.patch.setattr(sys, "argv", ["detect.py", *self.flags("theirs", flags)])
        runpy.run_path(str(script or self.yolov5.script("detect")), run_name="__main__")
        return contents(self.folder / "theirs")

    def command(self, flags):
        return ["detect", "--yolov5", str(self.yolov5.root), *self.flags("ours", flags)]

    def ours(self, flags, status=0):
        assert main(self.command(flags)) == status
        return contents(self.folder / "ours")

    def assert_alike(self, flags, least_lines=20):
        ours, theirs = comparable(self.ours(flags)), comparable(self.theirs(flags))
        assert sorted(ours) == sorted(theirs)
        assert [name for name in ours if ours[name] != theirs[name]] == []
        assert lines(ours) >= least_lines
        return ours


@pytest.fixture
def runs(yolov5, card, source, tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "MAX_FAILURES", 1)
    monkeypatch.setattr("gc.freeze", lambda: None)  # The command has its process to itself, and a test does not.
    monkeypatch.setattr(yolov5.module("models.yolo"), "model_info", lambda *_: None)  # A slow line of its log.
    monkeypatch.chdir(tmp_path)
    return Runs(yolov5, source, tmp_path, monkeypatch)
