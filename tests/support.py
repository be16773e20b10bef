"""Helpers for tests that need a process of their own, or have to wait."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import torch

from harness import reference
from harness.yolov5_oracle import CHILD_PATHS

REPOSITORY = Path(__file__).parents[1]
USE_THE_CARD = "import harness.emulator; harness.emulator.install()\n"


def python_command(*arguments, **environment):
    paths = os.pathsep.join(filter(None, [*CHILD_PATHS, os.environ.get("PYTHONPATH")]))
    return {"args": [sys.executable, *map(str, arguments)], "env": {**os.environ, "PYTHONPATH": paths, **environment}}


def run_python(*arguments, cwd=None, timeout=200, **environment):
    command = python_command(*arguments, **environment)
    return subprocess.run(**command, cwd=cwd, capture_output=True, text=True, timeout=timeout)


def run_cleanly(code, *arguments, **settings):
    """Runs code that must exit with 0, and print no traceback. Returns its output."""
    result = run_python("-c", textwrap.dedent(code), *arguments, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    print(result.stderr)  # Shown if the caller's checks fail.
    return result.stdout


def on_card(code):
    return USE_THE_CARD + textwrap.dedent(code)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return outcome


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("yolo_dali ")]


def detect_py_boxes(yolov5, source, img_size=640, conf_thres=0.25):
    """Each frame's boxes, by detect.py's steps and YOLOv5's own code."""
    general, device = yolov5.module("utils.general"), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = yolov5.module("models.common").DetectMultiBackend(str(yolov5.weights()), device)
    for step in reference.steps([source], img_size):
        image = torch.from_numpy(step.im).to(device).float()[None] / 255
        (boxes,) = general.non_max_suppression(model(image), conf_thres, max_det=1000)
        boxes = boxes.detach()
        boxes[:, :4] = general.scale_boxes(image.shape[2:], boxes[:, :4], step.im0.shape).round()
        yield boxes.tolist()
