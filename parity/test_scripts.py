"""YOLOv5's own scripts write the same files with our loaders as with theirs."""

import functools

import pytest
import torch

from harness import corpus, reference

USE_THE_CARD = "import harness.emulator; harness.emulator.install(); "
TORCH_OUTPUT = (
    ("torch.from_numpy(im)", "torch.as_tensor(im)"),
    ("vid_stride=vid_stride)", 'vid_stride=vid_stride, output="torch")'),
)


@pytest.fixture(scope="module")
def outputs(yolov5, tmp_path_factory):
    """Runs a script on a folder of videos and photos. Returns its log, its folder, and the files in that."""
    source = tmp_path_factory.mktemp("source")
    corpus.video(source / "wide.mp4", (360, 640), 8)
    corpus.video(source / "turned.mp4", (240, 426), 6, "hevc", matrix=(90, False), seed=1)
    corpus.image(source / "photo.jpg", (427, 640), seed=2)
    corpus.image(source / "drawing.png", (300, 250), seed=3)

    @functools.cache
    def outputs(task, *command):
        device = "0" if torch.cuda.is_available() else "cpu"
        project = tmp_path_factory.mktemp("runs")
        flags = ["--imgsz", 320, "--vid-stride", 2, "--device", device, "--save-txt"]
        flags += [] if task == "classify" else ["--save-conf"]
        log = yolov5.run(*command, "--weights", yolov5.weights(task), "--source", source, "--project", project, *flags)
        files = {str(path.relative_to(project)): path.read_bytes() for path in project.rglob("*.*")}
        assert sum(data.count(b"\n") for name, data in files.items() if name.endswith(".txt")) > 20
        return log, project, files

    return outputs


@pytest.mark.parametrize("edits", [(), TORCH_OUTPUT], ids=["only the import", "torch output"])
def test_detect_with_our_import(yolov5, best_card, outputs, tmp_path, edits):
    log, project, files = outputs("detect", yolov5.swapped_detect(tmp_path / "detect.py", USE_THE_CARD, edits))
    assert files == outputs("detect", yolov5.script("detect"))[2]
    assert len(reference.frames(project / "exp/wide.mp4")) == 4
    assert "mp4 is decoded by OpenCV" not in log


@pytest.mark.parametrize(("task", "flags"), [("detect", []), ("segment", []), ("classify", ["--no-replay"])])
def test_the_run_command(yolov5, outputs, task, flags):
    log, _, files = outputs(task, "-m", "yolo_dali", "run", *flags, yolov5.script(task))
    assert files == outputs(task, yolov5.script(task))[2]
    assert "frame by frame" not in log


def test_a_program_that_imports_the_script(yolov5, outputs, tmp_path):
    (program := tmp_path / "program.py").write_text(
        f"import sys; sys.path.append({str(yolov5.root)!r}); import detect\n"
        "detect.run(**vars(detect.parse_opt())); print('read by', detect.LoadImages.__mro__)"
    )
    log, project, files = outputs("detect", "-m", "yolo_dali", "run", "--video-codec", "libx264", program)
    expected = outputs("detect", yolov5.script("detect"))[2]
    assert "yolo_dali.loaders.images.LoadImages" in log.partition("read by")[2]
    assert files.keys() == expected.keys()
    assert {name for name in files if files[name] != expected[name]} == {"exp/wide.mp4", "exp/turned.mp4"}
    assert all(b"avc1" in files[name] for name in ("exp/wide.mp4", "exp/turned.mp4"))
    assert len(reference.frames(project / "exp/wide.mp4")) == 4
