"""Any of detect.py's sources, as batches whose frames are named as it names them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from yolo_dali.detect.ranks import Rank
from yolo_dali.loaders.batch import Batch, scaled
from yolo_dali.loaders.images import LoadImages
from yolo_dali.loaders.screenshots import LoadScreenshots
from yolo_dali.loaders.streams import LoadStreams
from yolo_dali.render.geometry import Fit
from yolo_dali.sources import IMG_FORMATS, VID_FORMATS

MAX_VIDEOS_COUNTED = 100  # Each is opened for that, before the first frame.

Kind = Literal["files", "download", "cameras", "screen"]


class Shot(NamedTuple):
    """`number` is None for a still image, and `camera` for any file."""

    path: Path
    number: int | None
    camera: int | None = None


Named = tuple[Batch, list[Shot]]


def kind_of(source: str) -> Kind:
    if re.match("https?://", source, re.IGNORECASE) and Path(source).suffix[1:] in IMG_FORMATS + VID_FORMATS:
        return "download"
    if re.match(r"\w+://", source) or source.isnumeric() or source.endswith(".streams"):
        return "cameras"
    return "screen" if source.lower().split()[:1] == ["screen"] and not os.path.exists(source) else "files"


class Files:
    def __init__(self, source: str, rank: Rank, **settings: Any) -> None:
        self.loader = LoadImages(source, shard_id=rank.index, num_shards=rank.count, **settings)
        self.names = self.loader.files if rank.count == 1 else LoadImages(source).files
        self.total = self.loader.total_frames if sum(self.loader.video_flag) <= MAX_VIDEOS_COUNTED else None

    def batches(self, size: int, dtype: torch.dtype, originals: bool) -> Iterator[Named]:
        is_video = dict(zip(self.loader.files, self.loader.video_flag, strict=True))
        last_path, last_number, count = "", 0, 0
        for batch in self.loader.batches(size, dtype, originals=originals):
            shots = []
            for path, number in zip(batch.paths, batch.frame_numbers, strict=True):
                if path != last_path or number <= last_number:  # A list may name a video twice.
                    file, count = Path(path), 0
                last_path, last_number, count = path, number, count + 1
                shots.append(Shot(file, count if is_video[path] else None))
            yield batch, shots


class Live:
    total = None

    def __init__(self, source: str, rank: Rank, vid_stride: int, **settings: Any) -> None:
        if rank.count > 1:
            raise ValueError("torchrun shares out files; for cameras, start one command for each card")
        self.loader: LoadScreenshots | LoadStreams
        if kind_of(source) == "screen":
            self.loader = LoadScreenshots(source, output="torch", **settings)
            self.names = [str(self.loader.screen)]
        else:
            self.loader = LoadStreams(source, vid_stride=vid_stride, output="torch", **settings)
            self.names = self.loader.sources

    def batches(self, size: int, dtype: torch.dtype, originals: bool) -> Iterator[Named]:
        if isinstance(self.loader, LoadScreenshots):
            numbered = enumerate(self._screenshots(self.loader, dtype), start=1)
        else:
            numbered = enumerate(self.loader.batches(dtype, include="all"))
        for number, batch in numbered:
            yield batch, [Shot(Path(name), number, camera) for camera, name in enumerate(batch.paths)]

    @staticmethod
    def _screenshots(loader: LoadScreenshots, dtype: torch.dtype) -> Iterator[Batch]:
        for name, image, frame, _, _ in loader:
            geometry = Fit(tuple(image.shape[1:]), auto=False).place(frame.shape[:2])
            yield Batch(scaled(image[None], dtype), [name], [loader.frame], [0.0], [geometry], [frame])
