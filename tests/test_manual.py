"""Runs the manual's examples as they are written, each page in a folder of its own."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from harness import corpus, reference, ultralytics_oracle
from tests.support import REPOSITORY, python_command

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(REPOSITORY.glob("docs/*.md")))]
# What each page's examples print. The fixture `demo` runs the README's, and tests/triton those of serving.md.
PRINTED = {
    "archive": [r"9 frames and [1-9]\d* boxes", r"\n0 frames and 0 boxes.*5 done"],
    "camera-service": [r"8 frames and [1-9]\d* boxes.*2 done"],
    "capture-loop": [],
    "counting": [r"square.mp4: \d+ in, \d+ out"],
    "dali-graph": [r"8, 3, 224, 224\]\) \[5, 11, 17, 23, 29, 35, 41, 47\]\n.*2, 3, 224, 224\]\) \[53, 59\]"],
    "handing-on": [r"\nclass\d+ +\d", r"[1-9] images and [1-9]\d* boxes", r"Empty: \[", r"square.mp4 1.5 \["],
    "parity": ["0 of 1 files differ"],
    "scripts": [],
    "second-stage": [r"torch.Size\(\[[1-9]\d*, 3, 224, 224\]\) \[\d"],
    "tracking": [r"square.mp4 9 0.3 ", r"square.mp4 59 1.96"],
    "tutorial": [r"(\n10 frames, [1-9]\d* boxes, total score .*\n)(\d+ frames/s\n\1){2}", r"4 frames and .*1 done"],
}
# The tutorial times 600 frames, which would take a CPU minutes.
SHORTER = {"yolo-dali-demo/landscape.mp4; done": "one-frame.mp4; done"}


def blocks(page):
    text = (REPOSITORY / page).read_text()
    return re.findall(r"^```(sh|python|diff)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def shell(folder, script):
    """Runs the lines that do not start with pip. What those install is there already."""
    installed = REPOSITORY / "bin/yolo-dali"  # It exists where the tests lie beside an installed wheel.
    program = f'"{installed}"' if installed.exists() else "python -m yolo_dali"
    lines = [f'python() {{ "{sys.executable}" "$@"; }}', f'yolo-dali() {{ {program} "$@"; }}']
    lines += [line for line in script.splitlines() if not line.startswith("pip ")]
    command = python_command() | {"args": ["bash", "-ec", "\n".join(lines)]}
    result = subprocess.run(**command, cwd=folder, capture_output=True, text=True, timeout=250)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_block(folder, kind, code, yolov5):
    if kind == "diff":
        return apply_diff(folder, code, yolov5)
    if kind == "sh":
        for long, short in SHORTER.items():
            code = code.replace(long, short)
        return shell(folder, code)
    name = re.match(r"# (\w+\.py)\n", code)  # Such a block is only saved, for later commands.
    (folder / (name[1] if name else "example.py")).write_text(code)
    return "" if name else shell(folder, "python example.py")


def apply_diff(folder, code, yolov5):
    heading, *lines = code.splitlines()
    old, new = ("\n".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    path, is_detect_py = folder / heading.removeprefix("--- "), heading.endswith("detect.py")
    old = old.replace("from ", f"from {yolov5.prefix}") if is_detect_py else old
    script = path.read_text("utf-8")
    assert old in script
    path.write_text(script.replace(old, new), "utf-8")
    flags = f'--weights "$PWD/yolov5n.pt" --source door.mp4 --nosave --save-txt --data {yolov5.root}/data/coco128.yaml'
    return shell(folder, f"python detect.py {flags} --name drop-in") if is_detect_py else ""


@pytest.fixture(scope="module")
def demo(yolov5, tmp_path_factory):
    """A folder with all that the pages expect of their reader."""
    ultralytics_oracle.go_offline(yolov5)
    from ultralytics import YOLO

    folder = tmp_path_factory.mktemp("demo")
    diff, commands = blocks("README.md")
    assert diff in blocks("docs/scripts.md")
    assert re.search(r"square +500x500", run_block(folder, *commands, yolov5))
    assert shell(folder, "python -c 'import yolo_dali; print(yolo_dali.__file__)'").startswith(f"{REPOSITORY}{os.sep}")
    YOLO("yolo11n.yaml").save(folder / "yolo11n.pt")
    shutil.copy(yolov5.weights(), folder / "yolov5n.pt")
    shutil.copy(yolov5.script("detect"), folder)
    shutil.copy(REPOSITORY / "examples/count_people.py", folder)
    for name, count in (("door", 4), ("yard", 4), ("one-frame", 1)):
        corpus.video(folder / f"{name}.mp4", (360, 640), count=count, rate=2)
    (folder / "cameras.streams").write_text("door.mp4\nyard.mp4\n")
    return folder


def test_every_page_with_examples_is_run():
    others = ("README.md", "docs/serving.md")
    assert [page for page in PAGES if blocks(page) and page not in others] == [f"docs/{name}.md" for name in PRINTED]


@pytest.mark.parametrize("page", PRINTED)
def test_the_examples_run(page, demo, yolov5, tmp_path):
    if page in ("counting", "handing-on"):
        pytest.importorskip("trackers" if page == "counting" else "pycocotools")
    folder = shutil.copytree(demo, tmp_path / "own")
    new = [(kind, code) for kind, code in blocks(f"docs/{page}.md") if code != "yolo-dali demo\n"]
    printed = "\n".join(["", *filter(None, (run_block(folder, *block, yolov5) for block in new))])
    assert [pattern for pattern in PRINTED[page] if not re.search(pattern, printed)] == [], printed
    if page == "scripts":
        assert list(folder.glob("runs/detect/exp/labels/square_*.txt"))
        assert list(folder.glob("runs/detect/drop-in/labels/door_*.txt"))
    if page == "capture-loop":
        assert np.shape(reference.frames(folder / "after.mp4")) == np.shape(reference.frames(folder / "before.mp4"))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md", "examples/README.md"])
def test_links_lead_somewhere(page):
    source = REPOSITORY / page
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", source.read_text()):
        target = source.parent / name if name else source
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], name


def test_the_service_starts_the_command_that_was_tried():
    ((_, tried),) = blocks("docs/camera-service.md")
    assert f"/bin/{tried.splitlines()[-1]}\n" in (REPOSITORY / "docs/camera-service.md").read_text()


def test_the_index_lists_every_example():
    listed = re.findall(r"^\| \[(.*?)\]", (REPOSITORY / "examples/README.md").read_text(), re.MULTILINE)
    assert sorted([*listed, "README.md"]) == sorted(path.name for path in REPOSITORY.glob("examples/*.*"))


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in REPOSITORY.glob("yolo_dali/**/*.py"))
    quoted = re.findall(r"^\| `(.*?)`", (REPOSITORY / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    from_others = ("libGL", "pkg_resources", "Weights only", "huggingface", "overrides", "implemented", "ERROR", "NAL")
    ours = [message for message in quoted if not any(word in message for word in from_others)]
    assert len(ours) > 30
    assert [message for message in ours if message not in source] == []


def test_architecture_shows_the_real_pipeline():
    (shown,) = re.findall(
        r"^```py\n(.*?)^```", (REPOSITORY / "docs/architecture.md").read_text(), re.DOTALL | re.MULTILINE
    )
    assert shown in (REPOSITORY / "yolo_dali/render/dali_pipeline.py").read_text()
