"""Answers requests, and keeps a few files open for the clients that will ask for more."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Mapping
from typing import Any

from yolo_dali.detect.detector import Detector
from yolo_dali.device.card import card_of
from yolo_dali.loaders.base import Device
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime import arguments
from yolo_dali.triton.paging import DONE, PagedFile, Reply
from yolo_dali.triton.repository import Settings
from yolo_dali.triton.request import Refusal, parse
from yolo_dali.triton.root import on_disk, open_under

MAX_WAITING, PATIENCE_SECONDS = 8, 10.0


class Service:
    """One thread at a time may ask."""

    def __init__(self, settings: Settings, device: Device) -> None:
        self._settings, self._root, self._waiting = settings, on_disk(settings.root), Waiting()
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

    def answer(self, parameters: Mapping[str, Any], content: bytes | None = None) -> Reply:
        given, span = parse(parameters, content)
        if isinstance(given, str) and not self._root:
            raise Refusal("this model has no root, so it takes no `path`; send the file's bytes as the input `file`")
        file = open_under(self._root, given) if isinstance(given, str) else given
        identity = None if isinstance(file, bytes) else file.identity  # Uploads are not kept, as they may be large.
        reading = self._waiting.take((identity, span))
        reading = reading or PagedFile(file, span, self._settings, self._detector, **self._placement)
        try:
            reply = reading.reply()
        except BaseException:
            reading.close()
            raise
        if identity and reading.next_frame != DONE:
            self._waiting.keep((identity, span._replace(first_frame=reading.next_frame)), reading)
        else:
            reading.close()
        return reply

    def close(self) -> None:
        self._waiting.close()


class Waiting:
    """Readings that decode ahead while their last reply travels. Without one, a request gets the same, but later."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readings: dict[PagedFile, tuple[Hashable, threading.Timer]] = {}

    def keep(self, request: Hashable, reading: PagedFile) -> None:
        """A newcomer gives way, or more clients than places would each evict the next."""
        if len(self._readings) >= MAX_WAITING:
            reading.close()
            return
        timer = threading.Timer(PATIENCE_SECONDS, self._drop, [reading])
        timer.daemon = True
        with self._lock:
            self._readings[reading] = request, timer
        timer.start()

    def take(self, request: Hashable) -> PagedFile | None:
        with self._lock:
            reading = next((reading for reading, (due, _) in self._readings.items() if due == request), None)
        return reading if reading and self._remove(reading) else None

    def close(self) -> None:
        for reading in list(self._readings):
            self._drop(reading)

    def _drop(self, reading: PagedFile) -> None:
        if self._remove(reading):
            reading.close()

    def _remove(self, reading: PagedFile) -> bool:
        with self._lock:
            if entry := self._readings.pop(reading, None):
                entry[1].cancel()
        return entry is not None
