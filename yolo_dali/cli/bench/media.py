"""The generated files that the workloads read. Each is made when it is first asked for."""

from __future__ import annotations

import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

import cv2

from yolo_dali.cli import samples

FULL_HD, ULTRA_HD, HD = (1080, 1920), (2160, 3840), (720, 1280)
LOOP_FRAMES = 120
DISTINCT_FILES = 8


@dataclass(frozen=True)
class Media:
    folder: Path
    scale: float

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 1)

    @functools.cache  # noqa: B019  It lives as long as the command.
    def clip(self, size_hw: tuple[int, int], frames: int, megabits: int, seed: int = 0) -> Path:
        path = self.folder / f"clip-{size_hw[0]}-{frames}-{seed}.mp4"
        return samples.write_h264(path, samples.scene(size_hw, frames, seed), b=f"{megabits}M")

    def long_video(self, size_hw: tuple[int, int], frames: int) -> str:
        """H.264 with a key frame every 60, at 8 Mbit/s in 1080p and 30 in 4K."""
        path = self.folder / f"long-{size_hw[0]}-{frames}.mp4"
        if not path.exists():
            clip = self.clip(size_hw, LOOP_FRAMES, 30 if size_hw == ULTRA_HD else 8)
            samples.write_looped(path, clip, self.scaled(frames // LOOP_FRAMES))
        return str(path)

    def short_clips(self, count: int) -> list[str]:
        return self._copies([self.clip(HD, 60, 4, seed) for seed in range(min(count, DISTINCT_FILES))], count)

    def photos(self, count: int) -> list[str]:
        originals = [self.folder / f"photo-{index}.jpg" for index in range(DISTINCT_FILES)]
        for path, image in zip(originals, samples.scene(FULL_HD, DISTINCT_FILES), strict=True):
            cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
        return self._copies(originals, count)

    def camera_loop(self) -> Path:
        """Numbered 1080p frames as a camera sends them: 4 Mbit/s, no B-frames, a key frame every second."""
        frames = samples.stamped(samples.scene(FULL_HD, samples.FPS * max(self.scaled(20), 4)))
        return samples.write_h264(self.folder / "camera.mp4", frames, b="4M", g="30", bf="0")

    def _copies(self, originals: list[Path], count: int) -> list[str]:
        names = (self.folder / f"copy-{index:05}{originals[0].suffix}" for index in range(self.scaled(count)))
        return [str(shutil.copy(originals[index % len(originals)], name)) for index, name in enumerate(names)]
