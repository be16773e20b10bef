"""How many 1080p30 cameras Ultralytics keeps up with, with its own predictor and with ours."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.cameras import KEPT_UP_SHARE, ladder, limit_of, playing
from benchmarks.detection.footage import Footage
from benchmarks.detection.programs import Programs
from benchmarks.measure import OURS, Result
from yolo_dali.cli.samples import FPS

SETTLE_SECONDS, WINDOW_SECONDS = 1.0, 2.5
# For each job: the method, its settings, the cameras that theirs tries first, and how many times as many ours does.
JOBS: dict[str, tuple[str, dict[str, Any], int, int]] = {
    "ultralytics-track-cameras": ("track", {}, 1, 5),
    "ultralytics-bytetrack-cameras": ("track", {"tracker": "bytetrack.yaml"}, 5, 2),
    "ultralytics-predict-cameras": ("predict", {}, 10, 3),
}


def results(programs: Programs, footage: Footage, name: str) -> Iterator[Result]:
    from ultralytics import YOLO

    from yolo_dali.ultralytics import predictor

    method, settings, count, hoped_for = JOBS[name]
    settings = {**settings, "device": str(programs.device), "verbose": False, "stream": True, "stream_buffer": True}
    with playing(footage.loop) as port:
        for contender in ("Ultralytics", OURS):
            model = YOLO(str(programs.ultralytics_weights))
            own = settings | ({"predictor": predictor(model)} if contender == OURS else {})
            watch = functools.partial(_watch, model, method, own, programs.scratch, port, name, contender)
            yield from (rows := list(ladder(watch, count, max(count // 6, 1))))
            count = hoped_for * max(limit_of(rows), 1)


def _watch(
    model: Any, method: str, settings: Mapping[str, Any], folder: Path, port: int, name: str, contender: str, count: int
) -> Result:
    (listed := folder / "cameras.streams").write_text("\n".join(f"http://127.0.0.1:{port}/{n}" for n in range(count)))
    ends: list[tuple[float, int]] = []  # When each batch ended, and how many results there had been.
    with contextlib.closing(getattr(model, method)(listed, **settings)) as stream:
        for seen, result in enumerate(stream):
            if not seen:
                start = time.perf_counter() + SETTLE_SECONDS
            if result is model.predictor.results[-1] and (now := time.perf_counter()) > start:
                ends.append((now, seen))
                if now > ends[0][0] + WINDOW_SECONDS:
                    break
    rate = (ends[-1][1] - ends[0][1]) / (ends[-1][0] - ends[0][0])
    notes = {"cameras": float(count), "kept up": int(rate >= KEPT_UP_SHARE * FPS * count)}
    return Result(name, f"{contender}, {count} cameras", rate, rate, rate, notes=notes)
