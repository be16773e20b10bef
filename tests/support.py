"""Helpers for tests that need a process of their own, or have to wait."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

from parity.yolov5_oracle import CHILD_PATHS

REPOSITORY = Path(__file__).parents[1]
USE_THE_CARD = "import parity.emulator; parity.emulator.install()\n"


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
    return [thread for thread in threading.enumerate() if thread.name == "yolo_dali"]
