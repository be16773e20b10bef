"""The jobs' videos and photos. They are cut from YOLOv5's sample photos, so that real weights find real objects."""

from __future__ import annotations

import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.clips import write_looped
from benchmarks.media import FULL_HD, HD, LOOP_FRAMES, MEGABITS, Media
from yolo_dali.cli import plain_opencv, samples

MAX_SAMPLES, PAN_STEP, NOISE = 4, 4, 6
CLIPS, DISTINCT_CLIPS = 12, 2
PHOTOS, DISTINCT_PHOTOS, THEIR_PHOTO_PASSES = 20_000, 128, 3
# Roughly as in COCO, where the long side is 640.
SHORT_SIDE_SHARES = {480: 0.34, 427: 0.26, 426: 0.1, 428: 0.06, 360: 0.05, 512: 0.05, 640: 0.05, 457: 0.05, 400: 0.04}
UPRIGHT_SHARE = 0.25


class Input(NamedTuple):
    path: Path
    frames: int


class Repeated(NamedTuple):
    """`whole` is `part` over and over. `twins` maps the stem of each of its outputs to that of its like in `part`."""

    part: Input
    whole: Input
    twins: dict[str, str]
    untimed_frames: int = 1


@dataclass(frozen=True)
class Footage:
    """Each file is made when it is first asked for."""

    media: Media
    sample_folder: Path

    @property
    def loop_frames(self) -> int:
        """Only a small scale shortens the loop."""
        return min(max(self.media.scaled(5 * LOOP_FRAMES), 3), LOOP_FRAMES)

    @functools.cached_property
    def loop(self) -> Path:
        return self._clip(FULL_HD, 0)

    def video(self, part_frames: int, whole_frames: int) -> Repeated:
        part, whole = self.looped(part_frames), self.looped(whole_frames)
        stem = whole.path.stem
        return Repeated(part, whole, {stem: stem} | _frame_twins(stem, whole.frames, stem, part.frames))

    @functools.cache  # noqa: B019  It lives as long as the command.
    def looped(self, frames: int) -> Input:
        loops = max(round(self.media.scaled(frames) / self.loop_frames), 1)
        return Input(write_looped(self._new_folder() / "pan.mp4", self.loop, loops), loops * self.loop_frames)

    def stills(self) -> Input:
        """The loop as OpenCV decodes it, under its labels' names. BMP is lossless, and far quicker than PNG."""
        folder = self._new_folder()
        for number, frame in enumerate(plain_opencv.frames(str(self.loop)), 1):
            cv2.imwrite(str(folder / f"pan_{number}.bmp"), frame)
        return Input(folder, self.loop_frames)

    @functools.cached_property
    def clips(self) -> Repeated:
        with ThreadPoolExecutor() as pool:
            distinct = list(pool.map(functools.partial(self._clip, HD), range(DISTINCT_CLIPS)))
        count, frames = max(self.media.scaled(CLIPS), DISTINCT_CLIPS + 1), self.loop_frames
        clips = self._linked(distinct, DISTINCT_CLIPS, count, frames)
        for stem, twin in list(clips.twins.items()):
            clips.twins.update(_frame_twins(stem, frames, twin, frames))
        return clips

    @functools.cached_property
    def photos(self) -> Repeated:
        """In its first pass detect.py meets each shape, which is slow, so that pass is not timed."""
        count, strip = max(self.media.scaled(DISTINCT_PHOTOS), 2), self._strip(640, 2 * 640)
        distinct = [self._jpeg(_photo(strip, seed)) for seed in range(count)]
        theirs = THEIR_PHOTO_PASSES * count
        return self._linked(distinct, theirs, max(self.media.scaled(PHOTOS), theirs + 1))._replace(untimed_frames=count)

    @functools.cached_property
    def two_photos(self) -> Repeated:
        return self._linked([self._jpeg(picture) for picture in self._pictures()[:2]], 2, 2)

    def _pictures(self) -> list[np.ndarray]:
        files = sorted(self.sample_folder.glob("*.jpg"))[:MAX_SAMPLES]
        pictures = [picture for file in files for picture in plain_opencv.frames(str(file))]
        return pictures + [next(samples.scene(HD, 1, seed)) for seed in range(len(pictures), 2)]

    def _strip(self, height: int, min_width: int) -> np.ndarray:
        """The pictures side by side."""
        row = np.hstack([cv2.resize(p, (p.shape[1] * height // p.shape[0], height)) for p in self._pictures()])
        return np.tile(row, (1, min_width // row.shape[1] + 1, 1))

    def _clip(self, size_hw: tuple[int, int], seed: int) -> Path:
        lefts = [PAN_STEP * (seed * LOOP_FRAMES + index) for index in range(self.loop_frames)]
        frames = _pan(self._strip(size_hw[0], lefts[-1] + size_hw[1]), size_hw[1], lefts)
        return samples.write_h264(self._new_folder() / "clip.mp4", frames, b=f"{MEGABITS[size_hw]}M")

    def _jpeg(self, picture: np.ndarray) -> Path:
        path = self._new_folder() / "photo.jpg"
        cv2.imwrite(str(path), picture, [cv2.IMWRITE_JPEG_QUALITY, 90])
        return path

    def _linked(self, distinct: list[Path], part_files: int, whole_files: int, frames_each: int = 1) -> Repeated:
        part, whole = (Input(self._new_folder(), files * frames_each) for files in (part_files, whole_files))
        for folder, files in ((part.path, part_files), (whole.path, whole_files)):
            for index, original in zip(range(files), itertools.cycle(distinct)):
                _link(original, folder / f"{index:05}{original.suffix}")
        return Repeated(part, whole, {f"{index:05}": f"{index % part_files:05}" for index in range(whole_files)})

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.media.folder))


def _pan(strip: np.ndarray, width: int, lefts: list[int]) -> Iterator[np.ndarray]:
    rng, height = np.random.default_rng(0), len(strip)
    grain = rng.integers(0, NOISE, (2 * height, width, 3), dtype=np.uint8)
    for left, top in zip(lefts, rng.integers(height, size=len(lefts)), strict=True):
        yield cv2.add(strip[:, left : left + width], grain[top : top + height])


def _photo(strip: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    short = rng.choice(list(SHORT_SIDE_SHARES), p=list(SHORT_SIDE_SHARES.values()))
    height, width = (640, short) if rng.random() < UPRIGHT_SHARE else (short, 640)
    top, left = rng.integers(len(strip) - height + 1), rng.integers(strip.shape[1] - width + 1)
    return strip[top : top + height, left : left + width]


def _frame_twins(stem: str, frames: int, twin: str, twin_frames: int) -> dict[str, str]:
    return {f"{stem}_{index + 1}": f"{twin}_{index % twin_frames + 1}" for index in range(frames)}


def _link(original: Path, path: Path) -> None:
    try:
        os.link(original, path)
    except OSError:  # Not every file system has hard links.
        shutil.copy(original, path)
