"""One pass over a request's file, a reply at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from yolo_dali.detect.detector import Detections, Detector
from yolo_dali.detect.feeds import FileFeed, ListedFiles
from yolo_dali.detect.found import Found
from yolo_dali.loaders.batch import Batch
from yolo_dali.sources.content import examine, examine_file
from yolo_dali.sources.memory import InMemory, Source
from yolo_dali.triton.repository import Settings
from yolo_dali.triton.request import OpenFile, Refusal, Span

Answer = dict[str, torch.Tensor]
DONE = -1


def open_loader(file: OpenFile | bytes, span: Span, **settings: Any) -> ListedFiles:
    """Only the content says what the file is, so it is never taken for a list, a pattern or a playlist."""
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
