"""The generated files that the workloads read. Each is made when it is first asked for."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2

from yolo_dali.cli import samples
from yolo_dali.cli.bench.verify import Expected, read_expected

FULL_HD, ULTRA_HD, HD, SMALL = (1080, 1920), (2160, 3840), (720, 1280), (432, 768)
MEGABITS = {ULTRA_HD: 30, FULL_HD: 8, HD: 4, SMALL: 1}
LOOP_FRAMES = 120
DISTINCT_FILES = 8


class Footage(NamedTuple):
    """The frames of `files` are those of `made_of`, which may name a file many times."""

    files: Sequence[str]
    made_of: Sequence[str]

    def expected(self) -> Iterator[Expected]:
        """OpenCV reads a repeated file once."""
        if len(set(self.made_of)) == len(self.made_of):
            return read_expected(self.made_of)
        frames = {file: list(read_expected([file])) for file in set(self.made_of)}
        return (frame for file in self.made_of for frame in frames[file])


@dataclass(frozen=True)
class Media:
    folder: Path
    scale: float

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 1)

    @functools.cache  # noqa: B019  It lives as long as the command.
    def clip(self, size_hw: tuple[int, int], frames: int, seed: int = 0) -> Path:
        path = self.folder / f"clip-{size_hw[0]}-{frames}-{seed}.mp4"
        return samples.write_h264(path, samples.scene(size_hw, frames, seed), b=f"{MEGABITS[size_hw]}M")

    def long_video(self, size_hw: tuple[int, int], frames: int) -> Footage:
        """A loop of H.264 with a key frame every 60."""
        path, clip = self.folder / f"long-{size_hw[0]}-{frames}.mp4", self.clip(size_hw, LOOP_FRAMES)
        loops = self.scaled(frames // LOOP_FRAMES)
        if not path.exists():
            samples.write_looped(path, clip, loops)
        return Footage([str(path)], [str(clip)] * loops)

    def short_clips(self, count: int) -> Footage:
        return self._copies([self.clip(HD, 60, seed) for seed in range(min(count, DISTINCT_FILES))], count)

    def photos(self, count: int) -> Footage:
        originals = [self.folder / f"photo-{index}.jpg" for index in range(DISTINCT_FILES)]
        for path, image in zip(originals, samples.scene(FULL_HD, DISTINCT_FILES), strict=True):
            cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
        return self._copies(originals, count)

    def camera_loop(self) -> Path:
        """Numbered 1080p frames as a camera sends them: 4 Mbit/s, no B-frames, a key frame every second."""
        frames = samples.stamped(samples.scene(FULL_HD, samples.FPS * max(self.scaled(20), 4)))
        return samples.write_h264(self.folder / "camera.mp4", frames, b="4M", g="30", bf="0")

    def _copies(self, originals: list[Path], count: int) -> Footage:
        made_of = [str(originals[index % len(originals)]) for index in range(self.scaled(count))]
        names = (self.folder / f"copy-{index:05}{originals[0].suffix}" for index in range(len(made_of)))
        return Footage([str(shutil.copy(*pair)) for pair in zip(made_of, names, strict=True)], made_of)
