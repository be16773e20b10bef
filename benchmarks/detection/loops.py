"""The loops that users already have, plain and with our work ahead of them. Both sides do the same whole video."""

from __future__ import annotations

import filecmp
import functools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.detection.children import memory_held
from benchmarks.detection.compare import compare, frame_count
from benchmarks.detection.footage import Footage, Input, Repeated
from benchmarks.detection.programs import Finished, Programs
from benchmarks.measure import OURS, WHOLE_SECONDS, Result
from benchmarks.media import LOOP_FRAMES
from yolo_dali.runtime.limits import usable_cores

SMALL_CARD_BYTES, SMALL_CARD_FRAMES = 3 * 2**30, 2 * LOOP_FRAMES
H264 = "libx264"


class Loop(NamedTuple):
    """`method` is one of an Ultralytics model, or None for detect.py."""

    title: str
    method: str | None
    settings: Mapping[str, Any] = {}
    saves: bool = False
    frames: int = 5 * LOOP_FRAMES

    @property
    def codecs(self) -> list[str | None]:
        return [None, H264] if self.saves else [None]

    def run(self, programs: Programs, source: Input, is_ours: bool, codec: str | None = None) -> Finished:
        if self.method:
            ours = {"video_codec": codec} if is_ours else None
            return programs.ultralytics(source, self.method, {**self.settings, "save": self.saves}, ours)
        through = ["run", *(["--video-codec", codec] if codec else [])] if is_ours else []
        flags = ["--save-txt", *([] if self.saves else ["--nosave"])]
        return programs.script(source, flags, max(source.frames // 3, 1), through)


LOOPS = {
    "detect-run": Loop("detect.py, labels", None),
    "detect-run-saved": Loop("detect.py, saved", None, saves=True),
    "ultralytics-predict": Loop("predict", "predict", frames=10 * LOOP_FRAMES),
    "ultralytics-batch": Loop("predict, batch=32", "predict", {"batch": 32}, frames=10 * LOOP_FRAMES),
    "ultralytics-track": Loop("track", "track"),
    "ultralytics-bytetrack": Loop("track with ByteTrack", "track", {"tracker": "bytetrack.yaml"}),
    "ultralytics-saved": Loop("predict, saved", "predict", saves=True),
}


def race(programs: Programs, footage: Footage, loop: Loop) -> Iterator[Result]:
    video = footage.video(loop.frames, loop.frames)
    theirs = loop.run(programs, video.whole, is_ours=False)
    yield _row(loop.title, "Ultralytics" if loop.method else "detect.py", theirs)
    for codec in loop.codecs:
        row = _our_row(loop.title, ours := loop.run(programs, video.whole, True, codec), theirs, video, codec)
        row.times_yolov5 = ours.frames_per_second / theirs.frames_per_second
        row.notes["x whole process"] = theirs.whole_seconds / ours.whole_seconds
        yield row


def on_a_small_card(programs: Programs, footage: Footage) -> Iterator[Result]:
    """The plain loops have the whole card, and run side by side, so these rows have no ratio."""
    video = footage.video(SMALL_CARD_FRAMES, SMALL_CARD_FRAMES)
    loops = [
        each
        for each in LOOPS.values()
        if "batch" not in each.settings and (programs.ultralytics_weights or not each.method)
    ]
    with ThreadPoolExecutor(usable_cores()) as pool:
        plain = list(pool.map(functools.partial(Loop.run, programs=programs, source=video.whole, is_ours=False), loops))
    with memory_held(programs.device, SMALL_CARD_BYTES, 3 * programs.timeout) as free_bytes:
        for loop, theirs in zip(loops, plain, strict=True):
            for codec in loop.codecs:
                ours = loop.run(programs, video.whole, True, codec)
                row = _our_row(f"{loop.title}, on a small card", ours, theirs, video, codec)
                row.notes["free GiB"] = free_bytes / 2**30
                yield row


def _row(title: str, contender: str, run: Finished) -> Result:
    notes = {"boxes a frame": run.boxes_per_frame, WHOLE_SECONDS: run.whole_seconds}
    rate = run.frames_per_second
    return Result(title, contender, rate, rate, rate, notes=notes)


def _our_row(title: str, ours: Finished, theirs: Finished, video: Repeated, codec: str | None) -> Result:
    """A video from their writer has to have their bytes, and one from ours their number of frames."""
    row = _row(title, f"{OURS}, {codec}" if codec else OURS, ours)
    labels = compare(ours.folder / "labels", theirs.folder / "labels", video.twins)
    _, row.compared_bytes, row.differing_bytes, row.failure = labels
    for expected in _videos(theirs):
        saved = _videos(ours)
        if codec and list(map(frame_count, saved)) != [video.whole.frames]:
            row.failure = "the saved video lacks frames"
        elif not (codec or (saved and filecmp.cmp(saved[0], expected, shallow=False))):
            row.failure = "the saved video differs"
    return row


def _videos(run: Finished) -> list[Path]:
    return [path for path in run.folder.iterdir() if path.is_file()]
