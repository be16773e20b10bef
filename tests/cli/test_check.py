import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import cv2
import pytest

from harness import corpus
from tests.cli.test_commands import status
from tests.support import REPOSITORY
from yolo_dali import LoadImages
from yolo_dali.cli import comparison, plain_opencv, samples


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus.video(tmp_path / "v.mp4")
    corpus.image(tmp_path / "i.png")


@pytest.fixture
def verdicts(capsys):
    def verdicts(*arguments, expecting=0):
        assert status("check", "--json", *arguments) == expecting
        return json.loads(capsys.readouterr().out)["files"]

    return verdicts


def outcomes(path):
    return {Path(case.get("name")).name: case[0].tag for case in ElementTree.parse(path).iter("testcase")}


def test_it_says_what_was_proved(card, capsys):
    assert status("check", ".") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1:4] for line in lines[1:3]] == [["opencv", "1", "0"], ["nvdec", "8", "0"]]
    assert lines[-1].startswith("For 1 of them both sides decoded on the CPU, so nothing was proved")


@pytest.mark.parametrize("way", ["", "--output torch", "--batch 3"])
def test_it_catches_one_wrong_byte(monkeypatch, verdicts, way):
    def changed(*arguments, real=plain_opencv.samples, **options):
        for sample in real(*arguments, **options):
            sample.image[5, 6, 1] ^= sample.number == 3
            yield sample

    monkeypatch.setattr(plain_opencv, "samples", changed)
    (verdict,) = verdicts("v.mp4", "--junit", "j.xml", "--require-gpu", *way.split(), expecting=1)
    assert verdict["first_difference"].startswith("frame 3, im0: 1 of 99840 bytes differ, by up to 1")
    assert cv2.imread(verdict["picture"])[5, 2 * 208 + 6].tolist() == [255] * 3
    assert outcomes("j.xml")["v.mp4"] == "failure"


@pytest.mark.parametrize("count", [7, 9])
def test_it_catches_a_frame_too_many_or_too_few(monkeypatch, capsys, count):
    frames = [*plain_opencv.samples("v.mp4")] * 2
    monkeypatch.setattr(plain_opencv, "samples", lambda path, *_, **__: frames[:count])
    assert status("check", "v.mp4") == 1
    assert f"8, but OpenCV gives {count}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "frames"),
    [
        ("--vid-stride 3", [1, 2, 3]),
        ("--vid-stride 3 --num-shards 2", [1, 3]),
        ("--vid-stride 3 --num-shards 2 --shard-id 1 --batch 2", [2]),
        ("--interval 0.1 --output torch --memory-budget 1", [1, 3, 3]),
        ("--start 0.1 --end 0.2", [1, 3, 3]),
        ("--start 0.19 --vid-stride 3 --batch 2", [1, 0, 1]),
        ("--start 0.05 --interval 0.1", [1, 2, 2]),
        ("--img-size 96 160 --no-auto --batch 5 --dtype float16 --no-originals", [1, 8, 8]),
        ("--img-size 100 --stride 8 --batch 32 --dtype float32", [1, 8, 8]),
    ],
)
def test_loader_settings(device, tmp_path, verdicts, flags, frames):
    corpus.video(tmp_path / "w.mp4", seed=1)
    found = verdicts(".", "--img-size", "64", *flags.split(), *(["--device", device] if device else []))
    assert [verdict["frames"] for verdict in found] == frames


@pytest.mark.parametrize(
    ("flags", "lost"),
    [
        ("--img-size 64 96", "img_size"), ("--stride 8 --img-size 96", "stride"), ("--no-auto", "auto"),
        ("--vid-stride 2", "vid_stride"), ("--interval 0.1", "interval"), ("--num-shards 2", "num_shards"),
        ("--start 0.1", "start"), ("--end 0.1", "end"), ("--start 9", "start"),
    ],
)  # fmt: skip
def test_it_catches_a_loader_that_ignores_a_setting(monkeypatch, verdicts, flags, lost):
    def forgetful(source, **settings):
        settings.pop(lost, None)
        return LoadImages(source, **settings)

    monkeypatch.setattr(comparison, "LoadImages", forgetful)
    verdicts(".", *flags.split(), expecting=1)


@pytest.mark.parametrize("way", ["", "--batch 4"])
def test_a_file_that_is_listed_twice(verdicts, way):
    Path("list.txt").write_text("v.mp4\nv.mp4\ni.png\ni.png")
    assert [verdict["frames"] for verdict in verdicts("list.txt", "--vid-stride", "3", *way.split())] == [1, 1, 2, 3]


@pytest.mark.parametrize(("line", "size"), [("320 v.mp4", "320"), ("64 96 v.mp4", "[64, 96]"), ("320 2024", "320")])
def test_the_source_may_follow_the_size(tmp_path, line, size):
    os.mkdir("2024")
    corpus.image(tmp_path / "2024/i.png")
    assert status("check", "--junit", "j.xml", "--img-size", *line.split()) == 0
    assert ElementTree.parse("j.xml").find(".//property[@name='img_size']").get("value") == size


def test_require_gpu(card, tmp_path, capsys):
    def run(source, *flags):
        return status("check", source, "--img-size", "64", "--require-gpu", "--junit", "j.xml", *flags)

    assert run(".") == 0
    corpus.video(tmp_path / "longer.mp4", count=20)
    assert run(".", "--start", "0.5") == 0
    assert outcomes("j.xml")["v.mp4"] == "skipped"
    assert run("i.png") == 3
    assert "no file was proved on a GPU" in capsys.readouterr().err
    assert outcomes("j.xml") == {"i.png": "system-out", "--require-gpu": "failure"}

    corpus.video(tmp_path / "old.avi", codec="mpeg4")
    corpus.image(tmp_path / "progressive.jpg", settings=[cv2.IMWRITE_JPEG_PROGRESSIVE, 1])
    Path("empty.mp4").touch()
    assert run(".") == 3
    failed = {name for name, outcome in outcomes("j.xml").items() if outcome == "failure"}
    assert failed == {"old.avi", "progressive.jpg", "empty.mp4", "--require-gpu"}


def test_the_cpu_proves_nothing():
    assert status("check", ".", "--device", "cpu", "--require-gpu") == 3


def test_the_report_holds_any_name():
    os.rename("v.mp4", os.fsdecode(b'<a> & "b" ]]> \x01\n\xff\xef\xbf\xbe\xc3\xa9.mp4'))
    Path("\x1b.jpg").touch()
    assert status("check", ".", "--junit", "new/j.xml") == 0
    assert outcomes("new/j.xml") == {
        "\\x1b.jpg": "skipped",
        "i.png": "system-out",
        '<a> & "b" ]]> \\x01\\n\\udcff\\ufffeé.mp4': "system-out",
    }
    assert ElementTree.parse("new/j.xml").find("testsuite").get("skipped") == "1"


def test_the_workflows_command_proves_every_generated_file(card, monkeypatch, verdicts):
    monkeypatch.setattr(samples, "FRAMES", 3)
    workflow = (REPOSITORY / "examples/parity-workflow.yml").read_text()
    (line,) = re.findall(r"run: yolo-dali check (.*)", workflow)
    assert {verdict["decoder"] for verdict in verdicts(*line.split())} == {"nvdec", "nvjpeg"}
    assert list(outcomes("yolo-dali-check/junit.xml").values()) == ["system-out"] * 21


def test_generated_files_leave_the_sources_first_video_first(monkeypatch, verdicts):
    monkeypatch.setattr(samples, "VIDEOS", [((64, 96), "h264", "mp4", {})])
    monkeypatch.setattr(samples, "PHOTOS", [])
    found = verdicts("--generated", "--vid-stride", "3", "--out", "a", "--img-size", "64", "v.mp4")
    assert [verdict["frames"] for verdict in found] == [2, 8]
