"""Opens any source with the loader that takes it, and gives the three kinds of loader one shape."""

import contextlib
import dataclasses
import os
import re
import shutil
import tempfile
import time
import urllib.request
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import torch

from yolo_dali.live.login import Login
from yolo_dali.live.mailbox import CameraState
from yolo_dali.live.web import WebClient, body_of, is_web
from yolo_dali.loaders.batch import Batch
from yolo_dali.loaders.images import LoadImages
from yolo_dali.loaders.screenshots import LoadScreenshots
from yolo_dali.loaders.streams import LoadStreams
from yolo_dali.render.geometry import Crops, Fit
from yolo_dali.sources.finding import IMG_FORMATS, VID_FORMATS, find_sources, suffix_of
from yolo_dali.sources.memory import Source
from yolo_dali.sources.redaction import without_secrets
from yolo_dali.video.capture import capture_options

TIMEOUT_SECONDS = 30
MAX_NAME_BYTES = 255
MAY_BE_LIVE = ("asf", "mpeg", "mpg", "ts")  # Cameras serve these too, without a length.


class Downloaded:
    """A temporary file, which is removed when this object is dropped."""

    def __init__(self, shown: str, name: str) -> None:
        folder = tempfile.mkdtemp(prefix="yolo_dali-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.shown, self.path = shown, os.path.join(folder, os.fsdecode(os.fsencode(name)[-MAX_NAME_BYTES:]))


def download(url: str) -> Downloaded | None:
    """Returns None unless the URL names an image or a video file on the web."""
    name = ""
    with contextlib.suppress(ValueError):
        name = os.path.basename(unquote(urlsplit(url).path)) if is_web(url) else ""
    if suffix_of(name) not in IMG_FORMATS + VID_FORMATS or "." not in name:
        return None
    shown = f"{without_secrets(url).partition('?')[0].partition('#')[0].rpartition('/')[0]}/{name}"
    try:
        client = WebClient(url, _proxy_of_downloads(url) | capture_options(), TIMEOUT_SECONDS, Login())
        with contextlib.closing(client), client.get(url) as reply:
            if suffix_of(name) in MAY_BE_LIVE and "Content-Length" not in reply.headers:
                return None
            downloaded = Downloaded(shown, name)
            with open(downloaded.path, "wb") as file:
                file.writelines(body_of(reply))
    except ConnectionError as error:
        raise ConnectionError(f"{without_secrets(url)} cannot be downloaded: {error}") from None
    return downloaded


def _proxy_of_downloads(url: str) -> dict[str, str]:
    """Chooses the proxy as YOLOv5's downloads do: by Python's variables, such as HTTPS_PROXY, and not FFmpeg's."""
    parts = urlsplit(url)
    is_bypassed = urllib.request.proxy_bypass(parts.hostname or "")
    proxy = "" if is_bypassed else urllib.request.getproxies().get(parts.scheme, "")
    return {"http_proxy": proxy if "://" in proxy or not proxy else f"http://{proxy}"}


class ListedFiles(LoadImages):
    """Reads just the given sources, in their order. It searches for none, and starts videos at `first_frame`."""

    def __init__(
        self,
        sources: Sequence[tuple[Source, str]],
        first_video: int | None = None,
        first_frame: int = 0,
        **settings: Any,
    ) -> None:
        """`first_video` is the index of the video that a stride treats as YOLOv5's first, or -1 for none."""
        self._listed = sources
        super().__init__([], **settings)
        self._late_video = self._late_video if first_video is None else first_video
        self._sampling = self._sampling.from_frame(first_frame)

    def _find(self, path: object) -> Sequence[tuple[Source, str]]:
        return self._listed


class FileFeed:
    """A download is named by its address, without secrets, and not by the temporary file that holds it."""

    def __init__(self, loader: LoadImages, downloaded: Downloaded | None = None) -> None:
        self.loader, self._downloaded = loader, downloaded
        self.names = [downloaded.shown] if downloaded else loader.files

    def file_of(self, name: str) -> str:
        return self.loader.files[0] if self._downloaded else name

    def causes(self, name: str) -> tuple[str, str]:
        """Returns why a source is skipped, and why it is damaged. Each text is empty where that is not so."""
        return self.loader.skipped.get(self.file_of(name), ""), self.loader.damaged.get(self.file_of(name), "")

    def batches(self, size: int, originals: bool, crops: Crops | None) -> Iterator[Batch]:
        for batch in self.loader.batches(size, originals=originals, crops=crops, in_order=False):
            yield dataclasses.replace(batch, paths=self.names * len(batch)) if self._downloaded else batch


class CameraFeed:
    def __init__(self, source: Any, **settings: Any) -> None:
        if spans := [name for name in ("start", "end") if name in settings]:
            raise ValueError(f"{spans[0]} is for files; of cameras, interval and vid_stride take fewer frames")
        self.loader = LoadStreams(source, output="torch", **settings)

    @property
    def names(self) -> list[str]:
        return self.loader.sources

    def causes(self, name: str) -> tuple[str, str]:
        state = next(camera for camera in self.loader.cameras if camera.name == name)
        if not state.decoded:
            return state.error or "it gave no frames", ""
        return "", state.error or (f"its connection broke {state.reconnects} times" if state.reconnects else "")

    def batches(self, size: int, originals: bool, crops: Crops | None) -> Iterator[Batch]:
        return self.loader.batches(include="fresh", crops=crops)


class ScreenFeed:
    def __init__(self, source: str, **settings: Any) -> None:
        settings.pop("on_error", None)  # A screen has no bad frames to skip.
        if settings.get("vid_stride") == 1:
            del settings["vid_stride"]
        if others := set(settings).difference(("img_size", "stride", "auto", "device")):
            raise ValueError(f"`screen` does not take {min(others)}")
        self.loader = LoadScreenshots(source, output="torch", **settings)
        self.names = [str(self.loader.screen)]

    def causes(self, name: str) -> tuple[str, str]:
        return "", ""

    def batches(self, size: int, originals: bool, crops: Crops | None) -> Iterator[Batch]:
        if crops is not None:
            raise ValueError("`screen` does not take crops; give it a region: screen [n] left top width height")
        for number, (name, image, frame, _, _) in enumerate(self.loader):
            geometry = Fit(tuple(image.shape[1:]), auto=False).place(frame.shape[:2])
            yield Batch(torch.as_tensor(image)[None], [name], [number], [time.time()], [geometry], [frame], [0.0])


AnyFeed = FileFeed | CameraFeed | ScreenFeed


def open_feed(source: Any, buffer: bool = False, **settings: Any) -> AnyFeed:
    """Opens any source. Only cameras use `buffer`. A list keeps its order, so that the results match its paths."""
    is_list = isinstance(source, (list, tuple))
    if isinstance(source, str) and (downloaded := download(source)):
        return FileFeed(LoadImages(downloaded.path, **settings), downloaded)
    if is_screen(source) or any(map(is_camera, source if is_list else [source])):
        return open_live(source, buffer, **settings)
    return FileFeed(ListedFiles(find_sources(source, keeps_order=is_list), **settings))


def open_live(source: Any, buffer: bool, **settings: Any) -> CameraFeed | ScreenFeed:
    return ScreenFeed(source, **settings) if is_screen(source) else CameraFeed(source, buffer=buffer, **settings)


def states_of(feed: AnyFeed) -> list[CameraState]:
    return feed.loader.cameras if isinstance(feed, CameraFeed) else []


def is_screen(source: Any) -> bool:
    return isinstance(source, str) and source.lower().split()[:1] == ["screen"] and not os.path.exists(source)


def is_camera(source: Any) -> bool:
    if not isinstance(source, (str, os.PathLike)):
        return isinstance(source, (int, Mapping))
    text = os.fspath(source)
    is_number = text.isdecimal() and not os.path.exists(text)
    return is_number or bool(re.match(r"\w+://|/dev/video\d+$", text)) or text.endswith((".streams", ".sdp"))
