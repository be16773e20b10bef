import argparse
import json
import re

import cv2
import pytest
import torch

from harness import corpus
from tests.support import run_cleanly, run_python
from yolo_dali import __version__
from yolo_dali.cli import bench, plain_opencv, run
from yolo_dali.cli.main import COMMANDS, main, make_parser
from yolo_dali.encode.encoder import DEFAULT_CODEC


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus.video(tmp_path / "v.mp4")
    corpus.image(tmp_path / "i.png")


def status(*arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    assert status(command, "--help") == 0
    text = capsys.readouterr().out
    assert text.startswith(f"usage: yolo-dali {command}")
    options = make_parser().parse_args(text.partition("example:\n  yolo-dali")[2].split())
    assert options.command == command


def test_help_shows_defaults(capsys):
    status("detect", "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert all(re.search(rf"\(default: {value}[,)]", text) for value in (640, 0.25, 1000, "exp", DEFAULT_CODEC))
    assert not re.search("default: (None|False)", text)


def test_help_and_version_import_neither_torch_nor_dali():
    run_cleanly("""
        import contextlib, sys
        from yolo_dali.cli.main import COMMANDS, main
        for line in (["--version"], ["--help"], *([command, "--help"] for command in COMMANDS)):
            with contextlib.suppress(SystemExit):
                main(line)
        assert not {"torch", "nvidia.dali"}.intersection(sys.modules)
    """)


@pytest.mark.parametrize(
    "line",
    [
        "", "fly", "check", "check gone.mp4", "check *.mov", "check . --img-size 0", "check . --device tpu",
        "demo --out v.mp4", "doctor --device cuda:99", "run gone.py", "run v.mp4", "bench gone", "bench --repeats 0",
        "bench --scale 9", "check --img-size 320", "check . --img-size 1 2 3", "check . --img-size big",
        "check . --vid-stride 0", "check . --vid-stride 2 --interval 1", "check . --batch 0", "check . --dtype float16",
        "check . --shard-id 2 --num-shards 2", "check --generated --out v.mp4", "check v.mp4 --start 9",
        "triton", "triton m --root gone", "triton m --weights gone.pt", "triton m --max-frames 0",
        "triton m --name ../x", "triton m --max-frames 9999", "triton v.mp4",
    ],
)  # fmt: skip
def test_bad_input_gets_one_line(line, capsys):
    assert status(*line.split()) == 2
    errors = capsys.readouterr().err
    assert errors.startswith("yolo-dali")
    assert errors.count("\n") == 1


def test_version(capsys):
    assert status("--version") == 0
    assert capsys.readouterr().out == f"yolo-dali {__version__}\n"


@pytest.mark.parametrize("arguments", [("check", "\x1b[2Jgone.mp4"), ("doctor", "\x1b[2Jgone.mp4")])
def test_an_error_line_escapes_control_characters(arguments, capsys):
    assert status(*arguments) == 2
    assert "\\x1b[2Jgone.mp4" in capsys.readouterr().err


def test_check_reads_a_named_image_of_any_suffix_and_escapes_its_name(tmp_path, capsys):
    (tmp_path / "i.png").rename("a\nb.picture")
    assert status("check", "a\nb.picture", "--device", "CPU") == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:4] == [f"{tmp_path}/a\\nb.picture", "opencv", "1", "0"]


def test_demo(card, capsys, monkeypatch):
    monkeypatch.setattr("yolo_dali.cli.demo.FRAMES", 4)
    assert status("demo") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:6]]
    assert [(row[3], row[5]) for row in rows] == [("nvdec", "0")] * 4
    assert cv2.imread("yolo-dali-demo/contact-sheet.png").std() > 20


def test_doctor(capsys):
    has_gpu = torch.cuda.is_available()
    assert status("doctor") == (not has_gpu)
    report = capsys.readouterr().out
    assert cv2.__version__ in report
    assert ("exact, as BT.601, limited range" if has_gpu else "none: ") in report


def test_run_passes_arguments_device_and_status(tmp_path):
    (tmp_path / "beside.py").write_text("LoadImages = OTHER = 'theirs'")
    (tmp_path / "script.py").write_text("""
import sys
from beside import OTHER, LoadImages
if __name__ == "__main__":
    loader = LoadImages("v.mp4")
    next(loader)
    print(sys.argv, OTHER, *(used.reason for used in loader.decoders.values()))
    sys.exit(5)
""")
    result = run_python("-m", "yolo_dali", "run", "script.py", "--help", "a b", "--device=cpu")
    assert result.returncode == 5
    assert result.stdout == "['script.py', '--help', 'a b', '--device=cpu'] theirs the CPU was asked for\n"


def test_run_says_if_it_had_nothing_to_swap(tmp_path):
    (tmp_path / "script.py").write_text("print('ran')")
    result = run_python("-m", "yolo_dali", "run", "script.py")
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "nothing was swapped" in result.stderr


@pytest.mark.parametrize(
    "loop",
    [
        "for path, img, im0s, cap in dataset: pass",
        "for index, (path, img, im0s, cap) in enumerate(dataset): pass",
        "for item in dataset: path, img, im0s, cap = item",
        "path, img, im0s, cap = next(iter(LoadImages('v.mp4')))",
    ],
)
def test_run_refuses_a_script_that_takes_four_values(tmp_path, capsys, loop):
    (tmp_path / "old.py").write_text(f"from utils.datasets import LoadImages\ndataset = LoadImages('v.mp4')\n{loop}")
    assert status("run", "old.py") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("yolo-dali run: old.py, line 3, takes four values")


def test_run_does_not_mistake_other_unpacking_for_four_values(tmp_path):
    (tmp_path / "script.py").write_text("""
from yolo_dali import LoadImages
for item in LoadImages("i.png"):
    path, im, im0, *rest = item
    n, c, h, w = im[None].shape
""")
    assert callable(run.execute(argparse.Namespace(script=tmp_path / "script.py", arguments=[], video_codec=None)))


def test_bench_on_a_source(card, tmp_path, capsys):
    (tmp_path / "empty.jpg").touch()
    assert status("bench", ".", "--repeats", "2") == 0
    assert "Decoded by nvdec and opencv. Every frame has OpenCV's bytes." in capsys.readouterr().out
    theirs, *ours = json.loads((tmp_path / "yolo-dali-bench/bench.json").read_text())["results"]
    assert [row["contender"] for row in ours] == ["yolo_dali NumPy tuples", "yolo_dali batches(32)"]
    for row in ours:
        assert row["times_yolov5"] == pytest.approx(row["frames_per_second"] / theirs["frames_per_second"])


def test_bench_makes_its_own_footage(monkeypatch, capsys):
    monkeypatch.setattr(bench, "SIZE_HW", (64, 96))
    monkeypatch.setattr(bench, "CLIP_FRAMES", 3)
    monkeypatch.setattr(bench, "usable_cores", lambda: 1)
    assert status("bench", "--repeats", "1", "--device", "cpu") == 0
    assert capsys.readouterr().out.count("has OpenCV's bytes") == 2


def test_bench_fails_if_the_bytes_differ(monkeypatch, capsys):
    model_input = plain_opencv.model_input
    monkeypatch.setattr(plain_opencv, "model_input", lambda *arguments: model_input(*arguments) ^ 1)
    assert status("bench", "i.png", "--repeats", "1") == 1
    assert "i.png differs from OpenCV" in capsys.readouterr().out


def test_a_bug_is_not_taken_for_bad_input(monkeypatch):
    def execute(options):
        raise AssertionError

    monkeypatch.setattr("yolo_dali.cli.doctor.execute", execute)
    with pytest.raises(AssertionError):
        main(["doctor"])
