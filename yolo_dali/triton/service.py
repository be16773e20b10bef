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
from yolo_dali.triton.paging import DONE, Answer, PagedFile
from yolo_dali.triton.repository import Settings
from yolo_dali.triton.request import on_disk, parse

MAX_WAITING, PATIENCE_SECONDS = 8, 10.0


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
