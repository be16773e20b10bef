"""Runs the manual's examples as they are written, in a folder of their own.

They get the wheel that is installed in YOLO_DALI_WHEEL_SITE, where that is set, and otherwise the checkout.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import corpus, reference, ultralytics_oracle
from tests.support import REPOSITORY

SITE = Path(os.environ.get("YOLO_DALI_WHEEL_SITE", REPOSITORY))
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(REPOSITORY.glob("docs/*.md")))]
# What each page's examples print. tests/triton has serving.md's.
PRINTED = {
    "README.md": [
        r"square +500x500",
        r"5 done, 0 damaged",
        r"square.mp4 1.5 \[",
        r"square.mp4 torch.Size\(\[\d+, 3, 640",
    ],
    "docs/archive.md": [r"9 frames and [1-9]\d* boxes", r"\n0 frames and 0 boxes.*5 done"],
    "docs/parity.md": ["0 of 1 files differ"],
    "docs/scripts.md": [],
    "docs/second-stage.md": [r"torch.Size\(\[[1-9]\d*, 3, 224, 224\]\) \[\d"],
    "docs/tracking.md": [r"\ndoor.mp4 0 \d+\.\d+ ", r"\nyard.mp4 0 "],
}


def blocks(page):
    return re.findall(r"^```(sh|python|diff)\n(.*?)^```", (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE)


def run(folder, *command):
    paths = [str(SITE), str(REPOSITORY / "harness/children"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    paths = [path for path in paths if path and (SITE == REPOSITORY or Path(path).resolve() != REPOSITORY)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=250)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_block(folder, kind, code, yolov5):
    if kind == "python":
        return run(folder, sys.executable, "-c", code)
    if kind == "sh":  # .ci/run does what the lines with pip do.
        program = f'"{SITE}/bin/yolo-dali"' if SITE != REPOSITORY else f'"{sys.executable}" -m yolo_dali'
        lines = [line for line in code.splitlines() if not line.startswith("pip ")]
        return run(folder, "bash", "-ec", "\n".join([f'yolo-dali() {{ {program} "$@"; }}', *lines]))
    old, new = ("\n".join(line[1:] for line in code.splitlines() if line[0] == sign) for sign in "-+")
    script = yolov5.script("detect").read_text("utf-8")
    old = old.replace("from ", f"from {yolov5.prefix}")
    assert old in script
    (folder / "detect.py").write_text(script.replace(old, new), "utf-8")
    flags = (
        f"--weights {folder}/yolov5s.pt --source door.mp4 --nosave --save-txt --data {yolov5.root}/data/coco128.yaml"
    )
    run(folder, sys.executable, "detect.py", *flags.split(), "--name", "drop-in")
    (folder / "detect.py").write_text(script, "utf-8")
    assert list(folder.glob("runs/detect/drop-in/labels/door_*.txt"))
    return ""


@pytest.mark.timeout(600)  # It starts a Python for each example, and each of those has a limit of its own.
def test_the_examples_run(yolov5, tmp_path):
    """In one test, since the later pages use the README's clips."""
    ultralytics_oracle.go_offline(yolov5)
    from ultralytics import YOLO

    YOLO("yolo11n.yaml").save(tmp_path / "yolo11n.pt")
    shutil.copy(yolov5.weights(), tmp_path / "yolov5s.pt")
    for name in ("door", "yard"):
        corpus.video(tmp_path / f"{name}.mp4", (360, 640), count=4, rate=2)
    (tmp_path / "cameras.streams").write_text("door.mp4\nyard.mp4\n")
    assert run(tmp_path, sys.executable, "-c", "import yolo_dali; print(yolo_dali.__file__)").startswith(str(SITE))

    assert [page for page in PAGES if blocks(page) and page != "docs/serving.md"] == list(PRINTED)
    for page, patterns in PRINTED.items():
        new = [block for block in blocks(page) if page == "README.md" or block not in blocks("README.md")]
        printed = "\n".join(["", *(run_block(tmp_path, *block, yolov5) for block in new)])
        assert [pattern for pattern in patterns if not re.search(pattern, printed)] == [], printed
    assert list(tmp_path.glob("runs/detect/exp2/labels/*.txt"))
    assert len(reference.frames(tmp_path / "copy.mp4")) == len(reference.frames(tmp_path / "yolo-dali-demo/square.mp4"))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    source = REPOSITORY / page
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", source.read_text()):
        target = source.parent / name if name else source
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], name


def test_architecture_shows_the_real_pipeline():
    (shown,) = re.findall(
        r"^```py\n(.*?)^```", (REPOSITORY / "docs/architecture.md").read_text(), re.DOTALL | re.MULTILINE
    )
    assert shown in (REPOSITORY / "yolo_dali/render/dali_pipeline.py").read_text()
