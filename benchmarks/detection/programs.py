"""Runs detect.py and our commands with the same flags, and reads their figures from what they print."""

from __future__ import annotations

import itertools
import json
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.detection import children, ultralytics_loop
from benchmarks.detection.children import JobFailed
from benchmarks.detection.footage import Input

GPU_TIMEOUT_SECONDS, CPU_TIMEOUT_SECONDS = 600, 3600  # They only catch a hang.
SUMMARY = re.compile(r"(\d+) frames and (\d+) boxes in ([\d.]+) s, .* start-up of ([\d.]+) s")
LOGGED_FRAME = re.compile(r"(image|video) \d+/\d+ ")
FALLBACK_MARK = "Fallback: "
MARKING_FALLBACKS = f"""
import logging, runpy
log, handler = logging.getLogger("yolo_dali.fallback"), logging.StreamHandler()
handler.setFormatter(logging.Formatter("{FALLBACK_MARK}%(message)s"))
log.addHandler(handler)
log.setLevel(logging.INFO)
runpy.run_module("yolo_dali", run_name="__main__")
"""


@dataclass(frozen=True)
class Finished:
    folder: Path
    lines: list[str]
    whole_seconds: float
    start_up_seconds: float
    frames_per_second: float
    boxes_per_frame: float


@dataclass(eq=False)
class Programs:
    yolov5: Path
    weights: Path
    device: torch.device
    scratch: Path
    log_folder: Path
    ultralytics_weights: Path | None = None
    _log_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @property
    def timeout(self) -> float:
        return GPU_TIMEOUT_SECONDS if self.device.type == "cuda" else CPU_TIMEOUT_SECONDS

    def script(
        self, source: Input, flags: Sequence[str], untimed_frames: int = 1, through: Sequence[str] = ()
    ) -> Finished:
        """detect.py, timed by its log and by its video's last write. `through` is a command of ours that runs it."""
        program = [*(("-m", "yolo_dali", *through) if through else ()), self.yolov5 / "detect.py"]
        folder, log, seconds = self._run(" ".join([*through, "detect.py"]), program, source, flags)
        lines, times = [line for _, line in log], [at for at, line in log if LOGGED_FRAME.match(line)]
        if len(times) != source.frames:
            raise JobFailed(f"detect.py logged {len(times)} frames of {source.frames}", lines)
        written = [path.stat().st_mtime - (time.time() - seconds) for path in folder.glob("*.mp4")]
        rate = (len(times) - untimed_frames) / (max([times[-1], *written]) - times[untimed_frames - 1])
        boxes = sum(len(path.read_bytes().splitlines()) for path in folder.glob("labels/*.txt"))
        return Finished(folder, lines, seconds, times[0], rate, boxes / len(times))

    def detect(self, source: Input, flags: Sequence[str], marks_fallbacks: bool = False) -> Finished:
        """`yolo-dali detect`, timed by its summary."""
        start = ("-c", MARKING_FALLBACKS) if marks_fallbacks else ("-m", "yolo_dali")
        folder, log, seconds = self._run("detect", [*start, "detect", "--yolov5", self.yolov5], source, flags)
        lines = [line for _, line in log]
        if not (summary := SUMMARY.search("".join(lines))):
            raise JobFailed("detect printed no summary", lines)
        frames, boxes, working_seconds, start_up_seconds = map(float, summary.groups())
        if frames != source.frames:
            raise JobFailed(f"detect did {frames:.0f} frames of {source.frames}", lines)
        rate = frames / max(working_seconds, 0.01)  # It prints hundredths.
        return Finished(folder, lines, seconds, start_up_seconds, rate, boxes / frames)

    def ultralytics(
        self, source: Input, method: str, settings: Mapping[str, Any], ours: Mapping[str, Any] | None
    ) -> Finished:
        """A loop over `predict` or `track`. `ours` has the arguments of our predictor, or is None for theirs."""
        folder, began_at = Path(tempfile.mkdtemp(dir=self.scratch)), time.time()
        device = {"device": "cpu"} if self.device.type == "cpu" else {}
        job = json.dumps({"method": method, "settings": {**settings, **device}, "ours": ours})
        program = ["-P", ultralytics_loop.__file__, self.ultralytics_weights, source.path, folder, job]
        log, seconds = self._logged(f"{method} {job}", program)
        lines = [line for _, line in log]
        figures = json.loads(next(line for line in reversed(lines) if line.startswith("{")))
        if figures["frames"] != source.frames:
            raise JobFailed(f"{method} gave {figures['frames']} results of {source.frames}", lines)
        return Finished(
            folder, lines, seconds, figures["first at"] - began_at, figures["rate"], figures["boxes"] / source.frames
        )

    def _run(
        self, name: str, program: Sequence[object], source: Input, flags: Sequence[str]
    ) -> tuple[Path, list[tuple[float, str]], float]:
        """Returns the results' folder, and what `_logged` does."""
        project = Path(tempfile.mkdtemp(dir=self.scratch))
        arguments = [*program, "--weights", self.weights, "--source", source.path, "--project", project, *flags]
        if self.device.type == "cpu":
            arguments += ["--device", "cpu"]
        return project / "exp", *self._logged(f"{name} {' '.join(flags)}, on {source.frames} frames,", arguments)

    def _logged(self, name: str, arguments: Sequence[object]) -> tuple[list[tuple[float, str]], float]:
        """Returns each line of output with its time, and the seconds of the whole process."""
        start = time.perf_counter()
        with children.python(arguments, self.device, self.timeout) as child:
            assert child.stdout
            log = [(time.perf_counter() - start, line) for line in child.stdout]
            status = child.wait()
            seconds = time.perf_counter() - start
        self.log_folder.mkdir(exist_ok=True)
        text = f"{name}\n" + "".join(f"{at:.3f} {s}" for at, s in log)
        (self.log_folder / f"{next(self._log_numbers):02}.log").write_text(text, encoding="utf-8")
        if status:
            cause = f"ran past {self.timeout} s" if seconds >= self.timeout else f"ended with status {status}"
            raise JobFailed(f"{name} {cause}", [line for _, line in log])
        return log, seconds
