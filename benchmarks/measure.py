"""Times one contender, and watches its memory."""

from __future__ import annotations

import contextlib
import gc
import math
import statistics
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import psutil
import torch

from yolo_dali import release
from yolo_dali.device.card import card_of

OURS, YOLOV5 = "yolo_dali", "YOLOv5's loop"
PEER_SECONDS = 1.0
WARM_UP_SECONDS, PEER_WARM_UP_SECONDS = 1.5, 0.2

# Yields how many frames it has just made ready. FINISHED stops the clock before it cleans up.
FINISHED = -1
WHOLE_SECONDS = "whole process s"  # The key of the note that the chart of whole commands draws.
Contender = Callable[[], Generator[int, None, None]]


@dataclass
class Result:
    workload: str
    contender: str
    frames_per_second: float
    slowest: float
    fastest: float
    cpu_ms_per_frame: float | None = None
    first_frame_ms: float | None = None
    gpu_mib: float | None = None
    host_mib: float | None = None
    process_mib: float | None = None
    differing_bytes: int | None = None
    compared_bytes: int | None = None
    times_yolov5: float | None = None
    notes: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    decoder: str | None = None

    HEADINGS: ClassVar[tuple[str, ...]] = (
        "workload", "contender", "frames/s", "spread", "x YOLOv5", "CPU ms", "first ms", "GPU MiB", "host MiB",
        "process MiB", "differing", "",
    )  # fmt: skip

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith(OURS)

    @property
    def rate_digits(self) -> int:
        return 2 if self.frames_per_second < 10 else 0

    def remarks(self) -> list[str]:
        notes = [f"{name} {value:.5g}" for name, value in self.notes.items()]
        notes += [f"on {self.decoder}"] if self.decoder else []
        return [*notes, f"FAILED: {self.failure}"] if self.failure else notes

    def line(self) -> str:
        ratio = [f"{self.times_yolov5:.2f} x theirs"] if self.is_ours and self.times_yolov5 else []
        figures = [f"{self.frames_per_second:.{self.rate_digits}f} frames/s", *ratio, *self.remarks()]
        return f"{self.workload}: {self.contender}: {', '.join(figures)}"

    def cells(self) -> list[str]:
        def show(value: float | None, digits: int = 0) -> str:
            return "-" if value is None else f"{value:.{digits}f}"

        return [
            self.workload,
            self.contender,
            show(self.frames_per_second, self.rate_digits),
            f"{show(self.slowest, self.rate_digits)}-{show(self.fastest, self.rate_digits)}",
            show(self.times_yolov5, 1),
            show(self.cpu_ms_per_frame, 2),
            *map(show, (self.first_frame_ms, self.gpu_mib, self.host_mib, self.process_mib, self.differing_bytes)),
            ", ".join(self.remarks()),
        ]


@dataclass
class _Peaks:
    """The most that GPU and host memory grew, and what the process held on the host before."""

    host_before_mib: float
    gpu_mib: float = 0.0
    host_mib: float = 0.0


@dataclass
class Bench:
    device: torch.device
    repeats: int
    limit_seconds: float = math.inf  # Ends a whole run early, from its first frame on.

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def measure(self, workload: str, contender: str, run: Contender, sampled: bool = False) -> Result:
        """Times whole runs, start-up included.

        A `sampled` contender is too slow for that. It gets a short run, timed from its first frame.
        """
        self._release_memory()
        with self._peak_memory() as peaks:
            self._time(run, PEER_WARM_UP_SECONDS if sampled else WARM_UP_SECONDS, sampled)
            rates, cpu_ms, first_ms = zip(
                *(
                    self._time(run, PEER_SECONDS if sampled else self.limit_seconds, sampled)
                    for _ in range(self.repeats)
                ),
                strict=True,
            )
        medians = statistics.median(cpu_ms), statistics.median(first_ms)
        rate = statistics.median(rates)
        memory = peaks.gpu_mib, peaks.host_mib, peaks.host_before_mib + peaks.host_mib
        return Result(workload, contender, rate, min(rates), max(rates), *medians, *memory)

    def _time(self, run: Contender, limit_seconds: float, sampled: bool) -> tuple[float, float, float]:
        begun = start = time.perf_counter()
        cpu_start = time.process_time()
        with contextlib.closing(run()) as counts:
            frames = first_count = next(counts, 0)
            first = time.perf_counter()
            cpu_first = time.process_time()
            for count in iter(lambda: next(counts, FINISHED), FINISHED):
                frames += count
                if time.perf_counter() - first > limit_seconds:
                    if sampled:
                        start, cpu_start, frames = first, cpu_first, frames - first_count
                    break
            if self.on_gpu:
                torch.cuda.current_stream(self.device).synchronize()
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        if not frames:
            raise ValueError("the source gives no frames")
        return frames / seconds, 1000 * cpu_seconds / frames, 1000 * (first - begun)

    def _release_memory(self) -> None:
        gc.collect()
        release()

    @contextlib.contextmanager
    def _peak_memory(self) -> Iterator[_Peaks]:
        card, process, done = card_of(self.device), psutil.Process(), threading.Event()
        peaks, free_before = _Peaks(process.memory_info().rss / 2**20), card.free_bytes() if card else 0

        def watch() -> None:
            while not done.wait(0.05):
                peaks.host_mib = max(peaks.host_mib, process.memory_info().rss / 2**20 - peaks.host_before_mib)
                if card:
                    peaks.gpu_mib = max(peaks.gpu_mib, (free_before - card.free_bytes()) / 2**20)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield peaks
        finally:
            done.set()
            watcher.join()
