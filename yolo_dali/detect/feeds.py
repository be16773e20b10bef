"""Any source, as batches from the loader that takes it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from yolo_dali.detect.web_files import Downloaded, download
from yolo_dali.loaders.batch import Batch
from yolo_dali.loaders.images import LoadImages
from yolo_dali.loaders.screenshots import LoadScreenshots
from yolo_dali.loaders.streams import LoadStreams
from yolo_dali.render.crops import Crops
from yolo_dali.render.geometry import Fit
from yolo_dali.sources.finding import Inputs, find_sources
from yolo_dali.sources.memory import Source

POLL_SECONDS = 0.05


class _InGivenOrder(LoadImages):
    """YOLOv5's loader sorts a list, and then its results would not match the caller's paths."""

    def _find(self, path: Inputs) -> Sequence[tuple[Source, str]]:
        return find_sources(path, keeps_order=isinstance(path, (list, tuple)))


class Files:
    """A download goes by its address, without secrets, and not by the temporary file that holds it."""

    def __init__(self, loader: LoadImages, downloaded: Downloaded | None = None) -> None:
        self.loader, self._downloaded = loader, downloaded

    def shown(self, file: str) -> str:
        return self._downloaded.shown if self._downloaded else file

    def cause(self, file: str) -> tuple[str, str]:
        """Why it is skipped, and why it is damaged."""
        return self.loader.skipped.get(file, ""), self.loader.damaged.get(file, "")

    @property
    def names(self) -> list[str]:
        return self.loader.files

    def batches(self, size: int, originals: bool, crops: Crops | None) -> Iterator[Batch]:
        return self.loader.batches(size, originals=originals, crops=crops, in_order=False)


class Cameras:
    def __init__(self, source: Any, **settings: Any) -> None:
        self.loader = LoadStreams(source, output="torch", **settings)

    def shown(self, name: str) -> str:
        return name

    def cause(self, name: str) -> tuple[str, str]:
        state = next(camera for camera in self.loader.cameras if camera.name == name)
        if not state.decoded:
            return state.error or "it gave no frames", ""
        return "", state.error or (f"its connection broke {state.reconnects} times" if state.reconnects else "")

    @property
    def names(self) -> list[str]:
        return self.loader.sources

    def require_one(self) -> None:
        """Waits until some camera has a frame, and raises if each has failed."""
        while (cameras := self.loader.cameras) and not any(camera.decoded for camera in cameras):
            if all(camera.error for camera in cameras):
                raise ConnectionError(f"Failed to open {cameras[0].name}: {cameras[0].error}")
            time.sleep(POLL_SECONDS)

    def batches(self, size: int, originals: bool, crops: Crops | None) -> Iterator[Batch]:
        return self.loader.batches(include="fresh", crops=crops)


class Screen:
    def __init__(self, source: str, **settings: Any) -> None:
        self.loader = LoadScreenshots(source, output="torch", **settings)
        self.names = [str(self.loader.screen)]

    def shown(self, name: str) -> str:
        return name

    def cause(self, name: str) -> tuple[str, str]:
        return "", ""

    def batches(self, size: int, originals: bool, crops: Crops | None) -> Iterator[Batch]:
        if crops is not None:
            raise ValueError("`screen` does not take crops; give it a region: screen [n] left top width height")
        for number, (name, image, frame, _, _) in enumerate(self.loader):
            geometry = Fit(tuple(image.shape[1:]), auto=False).place(frame.shape[:2])
            yield Batch(torch.as_tensor(image)[None], [name], [number], [time.time()], [geometry], [frame], [0.0])


AnySource = Files | Cameras | Screen


def open_feed(source: Any, buffer: bool = False, **settings: Any) -> AnySource:
    """Files lose no frame without a `buffer` either."""
    if isinstance(source, str) and (downloaded := download(source)):
        return Files(LoadImages(downloaded.path, **settings), downloaded)
    if is_screen(source) or any(map(is_camera, source if isinstance(source, (list, tuple)) else [source])):
        return open_live(source, buffer, **settings)
    return Files(_InGivenOrder(source, **settings))


def open_live(source: Any, buffer: bool, **settings: Any) -> Cameras | Screen:
    if is_screen(source):
        settings.pop("on_error", None)  # A screen has no bad frames to skip.
        if settings.get("vid_stride") == 1:
            del settings["vid_stride"]
        if others := set(settings).difference(("img_size", "stride", "auto", "device")):
            raise ValueError(f"`screen` does not take {min(others)}")
        return Screen(source, **settings)
    if spans := [name for name in ("start", "end") if name in settings]:
        raise ValueError(f"{spans[0]} is for files; of cameras, interval and vid_stride take fewer frames")
    return Cameras(source, buffer=buffer, **settings)


def is_screen(source: Any) -> bool:
    return isinstance(source, str) and source.lower().split()[:1] == ["screen"] and not os.path.exists(source)


def is_camera(source: Any) -> bool:
    if not isinstance(source, (str, os.PathLike)):
        return isinstance(source, (int, Mapping))
    text = os.fspath(source)
    is_number = text.isdecimal() and not os.path.exists(text)
    return is_number or bool(re.match(r"\w+://|/dev/video\d+$", text)) or text.endswith((".streams", ".sdp"))
