"""The generated files that the workloads read. Each is made when it is first asked for."""

from __future__ import annotations

import functools
import os
import random
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.clips import write_looped, write_mjpeg, write_mpeg4, write_ten_bit_hevc
from benchmarks.verify import Expected, read_expected
from harness.stamps import stamped
from yolo_dali.cli import samples

FULL_HD, ULTRA_HD, HD, SMALL = (1080, 1920), (2160, 3840), (720, 1280), (432, 768)
MEGABITS = {ULTRA_HD: 30, FULL_HD: 8, HD: 4, SMALL: 1}
LOOP_FRAMES = 120
DISTINCT_FILES = 8
# Like COCO's: a few shapes are common, and the many others have a long side of 640.
COCO_SHAPES = (
    *[(480, 640)] * 14, *[(427, 640)] * 9, *[(640, 480)] * 5, *[(426, 640), (640, 427), (375, 500)] * 3,
    (428, 640), (425, 640), (360, 640), (612, 612), (640, 640), (333, 500), (500, 375), (640, 426),
    *((height, 640) for height in range(290, 620, 26)), *((640, width) for width in range(361, 620, 47)),
)  # fmt: skip

Writer = Callable[[Path, Iterable[np.ndarray]], Path]


class Photo(NamedTuple):
    """JPEG is of quality 90."""

    size_hw: tuple[int, int] = FULL_HD
    layout: str = "420"
    suffix: str = ".jpg"
    is_progressive: bool = False

    def write(self, path: Path, seed: int) -> None:
        image = next(samples.scene(self.size_hw, 1, seed))
        settings = [cv2.IMWRITE_JPEG_QUALITY, 90, cv2.IMWRITE_JPEG_PROGRESSIVE, int(self.is_progressive)]
        if self.layout == "grey":
            image = image[..., 1]
        else:
            settings += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{self.layout}")]
        cv2.imwrite(str(path), image, settings if self.suffix == ".jpg" else [])


MIXED_PHOTOS = (
    Photo((3000, 4000)), Photo((480, 640), "444"), Photo(FULL_HD, "422"), Photo((1333, 1000)), Photo(HD, "grey"),
    Photo((2448, 3264), "422"), Photo((375, 500)), Photo((1600, 1200), "440"), Photo((1365, 2048), "444"),
)  # fmt: skip


class Footage(NamedTuple):
    """The frames of `files` are those of `made_of`, which may name a file many times."""

    files: Sequence[str]
    made_of: Sequence[str]
    auto: bool = True

    def expected(self) -> Iterator[Expected]:
        """OpenCV reads a repeated file once."""
        if len(set(self.made_of)) == len(self.made_of):
            return read_expected(self.made_of, self.auto)
        frames = {file: list(read_expected([file], self.auto)) for file in set(self.made_of)}
        return (frame for file in self.made_of for frame in frames[file])


@dataclass(frozen=True)
class Media:
    folder: Path
    scale: float

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 1)

    @functools.cache  # noqa: B019  It lives as long as the command.
    def clip(self, size_hw: tuple[int, int], frames: int, seed: int = 0, bits: int = 8) -> Path:
        path = self.folder / f"clip-{size_hw[0]}-{frames}-{seed}-{bits}.mp4"
        write = samples.write_h264 if bits == 8 else write_ten_bit_hevc
        return write(path, samples.scene(size_hw, frames, seed), b=f"{MEGABITS[size_hw]}M")

    def long_video(self, size_hw: tuple[int, int], frames: int, bits: int = 8) -> Footage:
        """A loop of H.264, or with 10 bits of HEVC, with a key frame every 60."""
        path = self.folder / f"long-{size_hw[0]}-{frames}-{bits}.mp4"
        clip = self.clip(size_hw, LOOP_FRAMES, bits=bits)
        loops = self.scaled(frames // LOOP_FRAMES)
        if not path.exists():
            write_looped(path, clip, loops)
        return Footage([str(path)], [str(clip)] * loops)

    def short_clips(self, count: int) -> Footage:
        return self._copies([self.clip(HD, 60, seed) for seed in range(min(count, DISTINCT_FILES))], count)

    def looped(self, write: Writer, suffix: str, frames: int, loop_frames: int = samples.FPS) -> Footage:
        """1080p. The loop is short, since making it and reading it with OpenCV take most of the time."""
        clip = write(
            self.folder / f"loop{suffix}", samples.scene(FULL_HD, min(loop_frames, max(self.scaled(frames), 4)))
        )
        loops = self.scaled(frames // loop_frames)
        return Footage([str(write_looped(self.folder / f"looped{suffix}", clip, loops))], [str(clip)] * loops)

    def small_mpeg4_clips(self, count: int) -> Footage:
        seeds = range(min(self.scaled(count), DISTINCT_FILES))
        clips = [write_mpeg4(self.folder / f"small-{seed}.mp4", samples.scene((240, 320), 60, seed)) for seed in seeds]
        return self._copies(clips, count)

    def coco(self, count: int) -> Footage:
        """They are links, as so many copies would take seconds to make."""
        picks = random.Random(0).choices(range(len(COCO_SHAPES)), k=self.scaled(count))
        originals = {pick: self.folder / f"coco-{pick}.jpg" for pick in picks}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda pick: Photo(COCO_SHAPES[pick]).write(originals[pick], pick), originals))
        made_of = [str(originals[pick]) for pick in picks]
        files = [str(self.folder / f"coco-link-{index:05}.jpg") for index in range(len(picks))]
        for original, file in zip(made_of, files, strict=True):
            os.link(original, file)
        return Footage(files, made_of)

    def photos(self, count: int, kinds: Sequence[Photo] = (Photo(),) * DISTINCT_FILES) -> Footage:
        originals = [self.folder / f"photo-{index}{kind.suffix}" for index, kind in enumerate(kinds)]
        for seed, (path, kind) in enumerate(zip(originals, kinds, strict=True)):
            kind.write(path, seed)
        return self._copies(originals, count)

    def camera_loop(self) -> Path:
        """Numbered 1080p frames as a camera sends them: 4 Mbit/s, no B-frames, a key frame every second."""
        frames = stamped(samples.scene(FULL_HD, samples.FPS * max(self.scaled(20), 4)))
        return samples.write_h264(self.folder / "camera.mp4", frames, b="4M", g="30", bf="0")

    def mjpeg_camera_loop(self) -> Path:
        frames = stamped(samples.scene(FULL_HD, 3 * samples.FPS))
        return write_mjpeg(self.folder / "camera.avi", frames)

    def _copies(self, originals: list[Path], count: int) -> Footage:
        """They last until the next are made."""
        made_of = [str(originals[index % len(originals)]) for index in range(self.scaled(count))]
        for earlier in self.folder.glob("copy-*"):
            earlier.unlink()
        names = (self.folder / f"copy-{index:05}{originals[0].suffix}" for index in range(len(made_of)))
        return Footage([str(shutil.copy(*pair)) for pair in zip(made_of, names, strict=True)], made_of)
