"""Checks and answers requests, a page of frames at a time. A few files stay open for the clients that want more."""

import contextlib
import difflib
import itertools
import os
import stat
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch

from yolo_dali.detect.detector import Detections, Detector
from yolo_dali.detect.feeds import FileFeed, ListedFiles
from yolo_dali.detect.found import Found
from yolo_dali.device.card import card_of
from yolo_dali.loaders.base import Device
from yolo_dali.loaders.batch import Batch
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime import arguments
from yolo_dali.sources.content import examine, examine_file
from yolo_dali.sources.memory import InMemory, Source
from yolo_dali.triton.repository import Settings

PARAMETERS = ("path", "interval", "start", "end", "first_frame")
NO_SUCH_FILE = "`path` names no readable file under the server's root"
Answer = dict[str, torch.Tensor]
DONE = -1
MAX_WAITING, PATIENCE_SECONDS = 8, 10.0


class Refusal(Exception):
    """The client or its file is at fault. Only such messages are sent back, and none names a path on the server."""


class Span(NamedTuple):
    interval: float | None = None
    start: float | None = None
    end: float | None = None
    first_frame: int = 0


class OpenFile:
    """`path` opens this very file for as long as the object lives, whatever happens to its name."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.path, status = f"/dev/fd/{descriptor}", os.fstat(descriptor)
        self.is_regular = stat.S_ISREG(status.st_mode)
        self.identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def parse(parameters: Mapping[str, Any], content: bytes | None, root: str) -> tuple[OpenFile | bytes, Span]:
    """Returns the file under the root that the request names, or else the bytes that it brings; and its span."""
    for name in set(parameters).difference(PARAMETERS):  # Others may be for another model of an ensemble.
        if meant := difflib.get_close_matches(name.lower(), PARAMETERS, 1, cutoff=0.85):
            raise Refusal(f"there is no parameter {name!r}; did you mean {meant[0]!r}?")
    if ("path" in parameters) == (content is not None):
        raise Refusal("give either the input `file` or the parameter `path`")
    if content is None and not isinstance(parameters["path"], str):
        raise Refusal(f"path must be a string, got {parameters['path']!r}")
    interval, start, end, first_frame = (_number(parameters.get(name)) for name in Span._fields)
    try:
        arguments.span(start, end)
        interval = None if interval is None else arguments.seconds("interval", interval)
        first_frame = 0 if first_frame is None else arguments.whole("first_frame", first_frame, 0)
    except ValueError as error:
        raise Refusal(str(error)) from None
    file = _open_under(root, parameters["path"]) if content is None else content
    return file, Span(interval, start, end, first_frame)


def on_disk(text: str) -> str:
    """Spells a name as it is on the disk, in UTF-8, although Triton starts its Python with ASCII."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def _open_under(root: str, path: str) -> OpenFile:
    """Opens a path that is relative to the root, or begins with it. Links must end under the root."""
    if not root:
        raise Refusal("this model has no root, so it takes no `path`; send the file's bytes as the input `file`")
    with contextlib.suppress(OSError, ValueError):
        relative = PurePosixPath(root, on_disk(path)).relative_to(root)
        if ".." not in relative.parts:  # A way out and back in would tell which folders exist outside.
            # O_PATH only points at the file, so that opening a pipe or a device does nothing.
            file = OpenFile(os.open(os.path.join(root, relative), os.O_PATH))
            is_inside = PurePosixPath(os.readlink(file.path)).is_relative_to(os.path.realpath(root))
            if is_inside and file.is_regular and os.access(file.path, os.R_OK):
                return file
    raise Refusal(NO_SUCH_FILE)


def _number(value: Any) -> Any:
    """Reads a number that an older client could send only as a string."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def open_loader(file: OpenFile | bytes, span: Span, **settings: Any) -> ListedFiles:
    """Opens a file by its content alone, so that it is never taken for a list, a pattern or a playlist."""
    source: Source
    if isinstance(file, bytes):
        source = InMemory("an upload", file)
        kind, problem = examine(source), source.problem
    else:
        source = file.path
        kind, problem = examine_file(source)
    if problem:
        raise _unreadable(problem)
    return ListedFiles([(source, kind)], on_error="skip", **span._asdict(), **settings)


class PagedFile:
    """Reads one reply ahead, to know whether there is more. `next_frame` is where that reply begins."""

    def __init__(
        self, file: OpenFile | bytes, span: Span, settings: Settings, detector: Detector | None, **placement: Any
    ) -> None:
        self._file = file  # The loader's path is valid only while this lives.
        self._replies: Iterator[Answer]
        if detector:
            self.loader = open_loader(file, span, **detector.model.loader_settings() | placement)
            found = Detections(FileFeed(self.loader), detector, originals=False)
            self._replies = map(_boxes, iter(lambda: list(itertools.islice(found, settings.max_frames)), []))
            self._nothing = _boxes([])
        else:
            fit = {"img_size": settings.img_size, "stride": settings.stride, "auto": settings.auto}
            self.loader = open_loader(file, span, **fit, **placement)
            self._replies = map(_images, self.loader.batches(settings.max_frames, originals=False))
            self._nothing = _images(Batch(torch.empty(0, 3, *settings.img_size, dtype=torch.uint8), [], [], [], [], []))
        self._ahead: Answer | None = None
        self.next_frame = span.first_frame

    def reply(self) -> Answer:
        reply = self._ahead or next(self._replies, self._nothing)
        self._ahead = next(self._replies, None)
        self.next_frame = int(self._ahead["frame_numbers"][0]) if self._ahead else DONE
        for cause in self.loader.skipped.values():
            raise _unreadable(cause)
        damage = "".join(self.loader.damaged.values()).encode()
        return reply | {
            "next_frame": torch.tensor([self.next_frame]),
            "damage": torch.tensor(list(damage), dtype=torch.uint8),
        }


def _unreadable(cause: str) -> Refusal:
    return Refusal(f"the file gives no frames: {cause}")


def _images(batch: Batch) -> Answer:
    places = batch.geometries
    return _frames(batch.frame_numbers, batch.timestamps, [place.source_hw for place in places]) | {
        "images": batch.images,
        "resized_hw": _pairs([place.resized_hw for place in places]),
        "padding_xy": _pairs([(place.left, place.top) for place in places]),
    }


def _boxes(found: list[Found]) -> Answer:
    boxes = [frame.boxes for frame in found]
    return _frames([f.frame_number for f in found], [f.timestamp for f in found], [f.size_hw for f in found]) | {
        "boxes": torch.cat([torch.empty(0, 6), *map(torch.from_numpy, boxes)]),
        "box_counts": torch.tensor(list(map(len, boxes)), dtype=torch.int32),
    }


def _frames(numbers: list[int], timestamps: list[float], sizes_hw: list[tuple[int, int]]) -> Answer:
    return {
        "frame_numbers": torch.tensor(numbers, dtype=torch.int64),
        "timestamps": torch.tensor(timestamps, dtype=torch.float64),
        "source_hw": _pairs(sizes_hw),
    }


def _pairs(pairs: list[tuple[int, int]]) -> torch.Tensor:
    return torch.tensor(pairs, dtype=torch.int32).reshape(-1, 2)


class Service:
    """One thread at a time may ask.

    A file with more frames waits for its client's next request, and decodes ahead meanwhile. A request for which no
    file waits gets the same reply, but later.
    """

    def __init__(self, settings: Settings, device: Device) -> None:
        self._settings, self._root = settings, on_disk(settings.root)
        self._waiting: dict[PagedFile, tuple[Hashable, threading.Timer]] = {}
        if self._root and not os.path.isdir(self._root):
            raise NotADirectoryError(f"the root {self._root} is not a folder on this machine")
        self.device = place = arguments.device(device)
        self._detector = None
        if settings.weights:
            self._detector = Detector(
                on_disk(settings.weights), settings.img_size, settings.conf_thres, settings.iou_thres,
                half=settings.half, device=place, yolov5=on_disk(settings.yolov5) or None,
            )  # fmt: skip
        self._placement = {"device": place, "memory_budget": default_budget(card_of(place)) // (MAX_WAITING + 1)}

    def answer(self, parameters: Mapping[str, Any], content: bytes | None = None) -> Answer:
        file, span = parse(parameters, content, self._root)
        identity = None if isinstance(file, bytes) else file.identity  # Uploads are not kept, as they may be large.
        waiting = (each for each, (due, _) in self._waiting.copy().items() if due == (identity, span))
        reading = next(filter(self._claim, waiting), None)
        reading = reading or PagedFile(file, span, self._settings, self._detector, **self._placement)
        try:
            reply = reading.reply()
        except BaseException:
            reading.loader.close()
            raise
        # Where all places are taken, the newcomer gives way. Otherwise each client would evict the next.
        if identity and reading.next_frame != DONE and len(self._waiting) < MAX_WAITING:
            timer = threading.Timer(PATIENCE_SECONDS, self._drop, [reading])
            timer.daemon = True
            self._waiting[reading] = (identity, span._replace(first_frame=reading.next_frame)), timer
            timer.start()
        else:
            reading.loader.close()
        return reply

    def close(self) -> None:
        for reading in self._waiting.copy():
            self._drop(reading)

    def _drop(self, reading: PagedFile) -> None:
        if self._claim(reading):
            reading.loader.close()

    def _claim(self, reading: PagedFile) -> bool:
        """Ends a file's wait. If a request and the timer both try, only one succeeds, since `pop` is atomic."""
        if entry := self._waiting.pop(reading, None):
            entry[1].cancel()
        return entry is not None
