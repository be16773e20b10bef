"""`yolo-dali detect` writes the folder that detect.py writes."""

import errno
import os
import runpy
import shutil
import signal
import subprocess
import sys
import warnings

import pytest
import torch

from parity import corpus, reference
from tests.live.servers import free_port
from tests.support import eventually
from yolo_dali.cli import samples
from yolo_dali.cli.main import main
from yolo_dali.detect import replay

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


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    corpus.video(folder / "wide.mp4", (360, 640), 45 if ON_GPU else 9)
    corpus.video(folder / "turned.mov", (240, 426), 6, "hevc", matrix=(90, False), seed=1)
    corpus.video(folder / "wider.mkv", (182, 322), 4, rate=12, seed=2)
    for seed, (name, size_hw) in enumerate([("a.jpg", (427, 640)), ("b.jpg", (214, 320)), ("c.png", (300, 250))]):
        corpus.image(folder / name, size_hw, seed=seed)
    corpus.image(folder / "d.v2.tif", (97, 131))
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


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
        ours, theirs = self.ours(flags), self.theirs(flags)
        assert sorted(ours) == sorted(theirs)
        assert [name for name in ours if ours[name] != theirs[name]] == []
        assert lines(ours) >= least_lines
        return ours


@pytest.fixture
def runs(yolov5, card, source, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Any camera has set it.
    monkeypatch.setattr(replay, "MAX_FAILURES", 1)
    monkeypatch.chdir(tmp_path)
    return Runs(yolov5, source, tmp_path, monkeypatch)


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
    assert ("The model is called frame by frame" in caplog.text) != ON_GPU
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
    assert runs.ours(flags + later) == theirs
    assert theirs["exp/predictions.csv"].count(b"\n") == lines(theirs) + 1 > 20


def test_a_list_with_repeats_and_a_second_run(runs, source, caplog):
    (runs.folder / "list.txt").write_text("\n".join(str(source / name) for name in ["wider.mkv", "a.jpg"] * 2))
    runs.assert_alike("--source list.txt --save-txt --save-crop --max-det 2", least_lines=8)
    assert "Several sources are named a, as with 1 more" in caplog.text
    files = runs.assert_alike(f"--source {source / 'a.jpg'} --save-txt --augment --hide-labels", least_lines=8)
    assert "exp2/a.jpg" in files


def test_an_exported_model(runs, caplog):
    model = torch.load(runs.yolov5.weights(), "cuda" if ON_GPU else "cpu", weights_only=False)["model"]
    model.model[-1].export = True
    with warnings.catch_warnings(action="ignore"):
        image = next(model.parameters()).new_zeros(1, 3, 320, 320)
        torch.jit.trace(model, image, check_trace=False).save("model.torchscript")
    with torch.jit.optimized_execution(False):  # Its fuser needs a compiler for the card.
        runs.assert_alike(f"--weights {runs.folder}/model.torchscript --save-txt --save-conf --nosave --vid-stride 3")
    assert ("because it is an exported model" in caplog.text) == ON_GPU


def test_cameras(runs, source):
    corpus.video(runs.folder / "left.mp4", (360, 640), 5)
    corpus.video(runs.folder / "right.mp4", (180, 320), 5, seed=1)
    (runs.folder / "two.streams").write_text("left.mp4\nright.mp4\n")
    runs.patch.setattr("cv2.imshow", lambda *_: 1 / 0)  # As on a machine without a display.
    ours, theirs = runs.ours("--source two.streams --save-txt"), runs.theirs("--source *.mp4 --save-txt --nosave")
    for name in ("left", "right"):
        # Which frames are met depends on time.
        seen, possible = ({d for n, d in files.items() if f"labels/{name}_" in n} for files in (ours, theirs))
        assert f"exp/labels/{name}_0.txt" in ours
        assert seen <= possible
        assert reference.frames(runs.folder / f"ours/exp/{name}.mp4")


def test_two_ranks_fill_one_folder(runs):
    flags = "--save-txt --save-csv --vid-stride 3"
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    runs.patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The CPU's sums depend on it.
    log = runs.yolov5.run(*launcher, f"--master-port={free_port()}", "-m", "yolo_dali", *runs.command(flags))
    shared = contents(runs.folder / "ours")
    shutil.rmtree(runs.folder / "ours")
    alone = runs.ours(flags)
    for files in (shared, alone):
        headings, *rows = files["exp/predictions.csv"].splitlines()
        files["exp/predictions.csv"] = [headings, *sorted(rows)]
    assert shared == alone
    assert "Rank 0: 0 frames" not in log
    assert "Rank 1: 0 frames" not in log


def test_ctrl_c_leaves_whole_files(runs, source):
    samples.write_looped(runs.folder / "long.mp4", source / "wide.mp4", 500)
    flags = runs.command(f"--source {runs.folder / 'long.mp4'} --save-txt --conf-thres 0.1")
    labels = runs.folder / "ours/exp/labels"
    with subprocess.Popen(**runs.yolov5.command("-m", "yolo_dali", *flags), stdout=subprocess.PIPE) as process:
        eventually(lambda: process.poll() is not None or (labels / "long_3.txt").exists(), 200)
        process.send_signal(signal.SIGINT)
        frames = int(process.communicate(timeout=60)[0].splitlines()[-1].split()[0])
    assert process.returncode == 130
    assert 3 <= frames < 4000
    assert len(reference.frames(labels.parent / "long.mp4")) == len(list(labels.iterdir())) == frames
    assert all(path.read_bytes().endswith(b"\n") for path in labels.iterdir())


def test_a_full_disk_stops_a_label(runs, capsys):
    (runs.folder / "ours/exp/labels").mkdir(parents=True)
    (runs.folder / "ours/exp/labels/a.txt").symlink_to("/dev/full")
    files = runs.ours("--save-txt --exist-ok", status=2)
    assert f"{os.strerror(errno.ENOSPC)}: '{runs.folder}/ours/exp/labels/a.txt'" in capsys.readouterr().err
    assert sorted(files) == ["exp", "exp/labels"]


def test_a_full_disk_leaves_a_video_that_plays(runs, source, capsys):
    usage, room = shutil.disk_usage("."), iter([2**30] * 3)
    runs.patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=next(room, 2**19)))
    runs.ours(f"--source {source / 'wide.mp4'}", status=2)
    assert os.strerror(errno.ENOSPC) in capsys.readouterr().err
    assert len(reference.frames(runs.folder / "ours/exp/wide.mp4")) == 3


def test_a_video_whose_name_is_not_text(runs, source):
    shutil.copy(source / "wider.mkv", os.fsdecode(b"caf\xe9 %d.mkv"))
    runs.ours("--source caf* --project ours")
    os.rename(os.fsdecode(b"ours/exp/caf\xe9 %d.mp4"), "written.mp4")
    assert len(reference.frames("written.mp4")) == 4


def test_weights_that_are_none(runs, capsys):
    (runs.folder / "notes.pt").write_text("no model")
    assert runs.ours("--weights notes.pt", status=2) == {}
    assert "YOLOv5 cannot load" in capsys.readouterr().err


def test_an_unreadable_image_comes_after_the_files_before_it(runs, source, capsys):
    shutil.copy(source / "a.jpg", "a.jpg")
    (runs.folder / "b.jpg").write_text("no picture")
    assert "exp/a.jpg" in runs.ours("--source *.jpg", status=2)
    assert "b.jpg" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--visualize", "--visualize is not supported"),
        ("--update", "--update is not supported"),
        ("--conf-thres 25", "--conf-thres must be from 0 to 1"),
        ("--imgsz 1 2 3", "--imgsz must be"),
        ("--yolov5 .", "is not a YOLOv5 checkout"),
    ],
)
def test_refusals(flags, message, capsys):
    assert main(["detect", *flags.split()]) == 2
    assert message in capsys.readouterr().err
