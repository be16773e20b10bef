"""Live cameras: what each loader costs, how old its frames are, and how many cameras it sustains."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from benchmarks.clips import camera_phase
from benchmarks.measure import OURS, YOLOV5, Bench, Result
from benchmarks.media import Media
from harness.stamps import read_stamps
from yolo_dali import LoadStreams
from yolo_dali.cli import plain_opencv
from yolo_dali.cli.comparison import differing_bytes
from yolo_dali.cli.samples import FPS
from yolo_dali.loaders.base import Output

REPOSITORY = Path(__file__).parents[1]
MAX_BACKLOG_SECONDS = 30
CAMERAS, MAX_CAMERAS = 32, 256
HOPED_FOR_RATIO = 4
KEPT_UP_SHARE, KEPT_UP_AGE_SECONDS = 0.97, 1.0


class Reader(NamedTuple):
    next_batch: Callable[[], Any]
    frames_decoded: Callable[[], int]
    decoders: Callable[[], set[str]] = set


class Timing(NamedTuple):
    """For how long there must be no backlog, the consumer then warms up, and it is watched."""

    quiet_seconds: int
    settle_seconds: float
    window_seconds: float


THOROUGH, BRIEF = Timing(2, 1.0, 4.0), Timing(1, 0.3, 2.0)


Opener = Callable[[list[str]], AbstractContextManager[Reader]]


def cameras(bench: Bench, media: Media) -> Iterator[Result]:
    with _served("1080p cameras", media.camera_loop(), THOROUGH) as watch:
        count = media.scaled(CAMERAS)
        yield watch(count, f"{OURS} NumPy", partial(_ours, bench.device, "numpy"))
        ours = partial(watch, contender=f"{OURS} torch", opener=partial(_ours, bench.device, "torch"))
        yield from ladder(ours, 3 * count, max(count // 2, 1))
        theirs = partial(watch, contender=YOLOV5, opener=_yolov5)
        yield from ladder(theirs, count, max(count // 4, 1))


def mjpeg_cameras(bench: Bench, media: Media) -> Iterator[Result]:
    """Their limit comes first, as it tells where to look for ours."""
    with _served("1080p MJPEG cameras", media.mjpeg_camera_loop(), BRIEF) as watch:
        count = media.scaled(CAMERAS)
        theirs = list(ladder(partial(watch, contender=YOLOV5, opener=_yolov5), count, max(count // 4, 1)))
        yield from theirs
        their_limit = limit_of(theirs)
        first = max(their_limit, 1) * (HOPED_FOR_RATIO if bench.on_gpu else 1)
        ours = partial(watch, contender=f"{OURS} torch", opener=partial(_ours, bench.device, "torch"))
        for result in ladder(ours, first, max(their_limit // 2, 1)):
            if their_limit and result.notes["kept up"]:
                result.notes["x YOLOv5's cameras"] = result.notes["cameras"] / their_limit
            yield result


@contextlib.contextmanager
def playing(clip: Path) -> Iterator[int]:
    """The port of cameras that play the clip."""
    command = [sys.executable, "-m", "benchmarks.camera_server", str(clip.absolute())]
    with subprocess.Popen(
        command, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        assert server.stdout
        yield int(server.stdout.readline())


@contextlib.contextmanager
def _served(workload: str, clip: Path, timing: Timing) -> Iterator[Callable[..., Result]]:
    """Gives `_watch`, for cameras that play the clip."""
    expected = [plain_opencv.model_input(image) for image in plain_opencv.frames(str(clip))]
    with playing(clip) as port:
        yield partial(_watch, workload, timing, port, expected)


def limit_of(results: Iterable[Result]) -> int:
    """The most cameras that were kept up with, or 0."""
    return int(max(result.notes["cameras"] * result.notes["kept up"] for result in results))


def ladder(watch: Callable[[int], Result], count: int, step: int) -> Iterator[Result]:
    """Goes up while the cameras are kept up with, or down until they are."""
    yield (result := watch(count))
    kept_up = bool(result.notes["kept up"])
    while result.notes["kept up"] == kept_up and 0 < (count := count + (step if kept_up else -step)) <= MAX_CAMERAS:
        yield (result := watch(count))


def _settle(reader: Reader, count: int, quiet_seconds: int) -> int:
    """Waits while the loader works off its start-up backlog, faster than the cameras send. Returns for how long."""
    quiet = seconds = 0
    while quiet < quiet_seconds and seconds < MAX_BACKLOG_SECONDS:
        before = reader.frames_decoded()
        time.sleep(1)
        is_quiet = KEPT_UP_SHARE * (reader.frames_decoded() - before) <= FPS * count
        quiet, seconds = quiet + 1 if is_quiet else 0, seconds + 1
    return seconds - quiet


def _watch(
    workload: str, timing: Timing, port: int, expected: list[Any], count: int, contender: str, opener: Opener
) -> Result:
    """A consumer that asks for a batch 30 times a second, or as often as it can."""
    ages: list[float] = []
    with opener([f"http://127.0.0.1:{port}/{camera}" for camera in range(count)]) as reader:
        backlog_seconds = _settle(reader, count, timing.quiet_seconds)
        for seconds in (timing.settle_seconds, timing.window_seconds):
            ages.clear()
            start, cpu_start, frames_before, batches = time.time(), time.process_time(), reader.frames_decoded(), 0
            while time.time() - start < seconds:
                batch = torch.as_tensor(reader.next_batch())
                now, batches = time.time(), batches + 1
                numbers = read_stamps(batch[:, 0, batch.shape[2] // 2].cpu().numpy())
                ages += [
                    (now * FPS - camera_phase(camera) - n) % len(expected) / FPS for camera, n in enumerate(numbers)
                ]
                time.sleep(max(start + batches / FPS - time.time(), 0))
        elapsed, cpu_seconds = time.time() - start, time.process_time() - cpu_start
        frames, decoders = reader.frames_decoded() - frames_before, reader.decoders()
    rate, age = frames / elapsed, float(np.percentile(ages, 95))
    result = Result(workload, f"{contender}, {count} cameras", rate, rate, rate, 1000 * cpu_seconds / (frames or 1))
    last = batch.cpu().numpy()
    result.differing_bytes = differing_bytes(last, np.stack([expected[n % len(expected)] for n in numbers]))
    result.compared_bytes, result.decoder = last.size, " and ".join(sorted(decoders)) or None
    result.notes = {
        "cameras": count,
        "cores busy": round(cpu_seconds / elapsed, 2),
        "batches/s": round(batches / elapsed, 1),
        "p95 age ms": round(1000 * age),
        "backlog s": backlog_seconds,
        "kept up": int(rate >= KEPT_UP_SHARE * FPS * count and age <= KEPT_UP_AGE_SECONDS),
    }
    return result


@contextlib.contextmanager
def _ours(device: torch.device, output: Output, urls: list[str]) -> Iterator[Reader]:
    with LoadStreams(urls, device=device, output=output, timeout=60) as loader:
        yield Reader(
            lambda: next(loader)[1],
            lambda: sum(camera.decoded for camera in loader.cameras),
            lambda: {camera.decoder.name for camera in loader.cameras},
        )


@contextlib.contextmanager
def _yolov5(urls: list[str]) -> Iterator[Reader]:
    """A thread per camera converts every frame, and the consumer letterboxes the latest of each."""
    latest: dict[str, Any] = {}
    counts = dict.fromkeys(urls, 0)
    stop = threading.Event()

    def follow(url: str, capture: cv2.VideoCapture) -> None:
        while not stop.is_set() and (image := capture.read()[1]) is not None:
            latest[url], counts[url] = image, counts[url] + 1
        capture.release()

    threads = []
    try:
        for url in urls:
            capture = cv2.VideoCapture(url)
            latest[url] = capture.read()[1]
            threads.append(threading.Thread(target=follow, args=(url, capture)))
            threads[-1].start()
        yield Reader(
            lambda: np.stack([plain_opencv.model_input(latest[url]) for url in urls]), lambda: sum(counts.values())
        )
    finally:
        stop.set()
        for thread in threads:
            thread.join()
