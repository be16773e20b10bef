"""The benchmark's races against detect.py."""

import json
import shutil

import pytest

from benchmarks.detection import jobs
from benchmarks.detection.compare import compare
from benchmarks.main import main
from yolo_dali.cli import samples


def test_a_race_is_equal_until_a_label_changes(yolov5, tmp_path, monkeypatch):
    for name, value in yolov5.command()["env"].items():
        monkeypatch.setenv(name, value)
    untouched = []

    def compare_after_a_change(ours, theirs, twins):
        untouched.append(compare(ours, theirs, twins))
        last = max(ours.glob("labels/*.txt"))
        assert not (theirs / "labels" / last.name).exists()  # Only its twin can show the change.
        last.write_bytes(b"x" + last.read_bytes()[1:])
        return compare(ours, theirs, twins)

    monkeypatch.setattr(jobs, "_prepare", lambda *_: None)  # Warming up would double the time.
    monkeypatch.setattr(jobs, "compare", compare_after_a_change)
    flags = ["--weights", yolov5.weights(), "--yolov5", yolov5.root, "--scale", 0.0004, "--out", tmp_path]
    assert main(["--only", "detect-photos-saved", "--device", "cpu", *map(str, flags)]) == 1

    assert [(found.differing_bytes, found.failure) for found in untouched] == [(0, None)]
    theirs, ours = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert ours["differing_bytes"] == 1
    assert ours["times_yolov5"] == pytest.approx(ours["frames_per_second"] / theirs["frames_per_second"])
    assert ours["notes"]["boxes a frame"] > 0


@pytest.mark.parametrize("fault", ["missing label", "extra label", "picture", "short video", "no labels"])
def test_the_comparison_fails(tmp_path, fault):
    theirs, ours, twins = tmp_path / "theirs", tmp_path / "ours", {"a": "a"}
    (theirs / "labels").mkdir(parents=True)
    (theirs / "labels/a.txt").write_text("0 0.5 0.5 1 1\n")
    samples.write_photo(theirs / "a.jpg", (32, 32))
    samples.write_h264(theirs / "a.mp4", samples.scene((32, 32), 3))
    shutil.copytree(theirs, ours)
    (ours / "record.jsonl").write_text("{}\n")
    assert compare(ours, theirs, twins).failure is None

    {
        "missing label": (ours / "labels/a.txt").unlink,
        "extra label": (ours / "labels/b.txt").touch,
        "picture": lambda: samples.write_photo(ours / "a.jpg", (32, 32), seed=1),
        "short video": lambda: samples.write_h264(ours / "a.mp4", samples.scene((32, 32), 2)),
        "no labels": lambda: [shutil.rmtree(side / "labels") for side in (ours, theirs)],
    }[fault]()
    assert compare(ours, theirs, twins).failure


def test_a_detection_job_needs_weights(capsys):
    assert main(["--only", "detect-video"]) == 2
    assert "needs --weights" in capsys.readouterr().err
