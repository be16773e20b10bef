"""From batches to boxes, within the GPU's memory. The model runs one batch while the one before is suppressed."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from yolo_dali.detect.model import Model, ModelError
from yolo_dali.inference.nms import Thresholds
from yolo_dali.inference.replay import WIDTH, Replay, free_bytes, power_of_two
from yolo_dali.loaders.batch import Batch, one_behind, scaled
from yolo_dali.runtime.logs import fallback_log

MAX_BATCH, MAX_BATCH_PIXELS = 32, 32 * 640 * 640
CPU_BATCH = 4  # On a CPU each frame runs alone, so a larger batch would only delay the results.
ANCHORS_PER_PIXEL = 1 / 16


class _Started(NamedTuple):
    """Some images of a batch, for which the model has been called. They have no `predictions` if memory ran out."""

    batch: Batch
    rows: range
    predictions: torch.Tensor | None = None
    ready: Any = None


class Inference:
    """Sizes its batches to stay clear of a full GPU, where cuDNN would turn to algorithms that give other bits."""

    def __init__(self, model: Model, thresholds: Thresholds) -> None:
        self._model, self._thresholds = model, thresholds
        self.batch_size, self._width = _sizes(model)
        self._replay = self._new_replay()

    def boxes_of(self, batches: Iterable[Batch], overlaps: bool) -> Iterator[tuple[Batch, int, np.ndarray]]:
        """Yields each image's batch, its row there, and its boxes on the original.

        If it `overlaps`, a batch's NMS waits until the model has the next batch to work on.
        """
        parts = (part for batch in batches for part in self._parts(batch, range(len(batch))))
        for started in one_behind(parts) if overlaps else parts:
            for row, boxes in zip(started.rows, self._finish(started), strict=True):
                yield started.batch, row, boxes

    def _parts(self, batch: Batch, rows: range) -> Iterator[_Started]:
        while rows:  # The batch size may shrink between two parts.
            own, rows = rows[: self.batch_size], rows[self.batch_size :]
            yield self._start(batch, own)

    def _finish(self, started: _Started) -> list[np.ndarray]:
        if started.predictions is not None:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return self._boxes(started)
        self._shrink(len(started.rows))
        return [boxes for part in self._parts(started.batch, started.rows) for boxes in self._finish(part)]

    @torch.inference_mode()
    def _start(self, batch: Batch, rows: range) -> _Started:
        with contextlib.suppress(torch.cuda.OutOfMemoryError), self._model.blamed():
            images = scaled(batch.images[rows.start : rows.stop], self._model.dtype)
            predictions = self._replay(images) if self._replay else self._model.predict(images)
            ready = torch.cuda.current_stream(predictions.device).record_event() if predictions.is_cuda else None
            return _Started(batch, rows, predictions, ready)
        return _Started(batch, rows)

    @torch.inference_mode()
    def _boxes(self, started: _Started) -> list[np.ndarray]:
        batch, rows, predictions, ready = started
        assert predictions is not None
        if ready:
            self._stream.wait_event(ready)
        with torch.cuda.stream(self._stream) if ready else contextlib.nullcontext():
            with self._model.blamed():
                kept = self._model.suppression(predictions, self._thresholds)
            counts = list(map(len, kept))
            # The boxes are scaled on the model's device, since a GPU rounds a division in its own way.
            boxes = torch.from_numpy(np.concatenate(kept)).to(predictions.device)
            placed = self._model.on_originals(batch, boxes, np.repeat(rows, counts))
        return np.split(placed, np.cumsum(counts[:-1], dtype=int))

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """NMS has its own stream, because it waits for the GPU and must not wait for the model's next batch."""
        return torch.cuda.Stream(self._model.device, priority=-1)

    def _shrink(self, failed_size: int) -> None:
        if failed_size == 1 and not self._replay:
            raise ModelError("the GPU has too little free memory for one frame; free some, or lower the image size")
        if failed_size <= self.batch_size:
            self.batch_size, self._width = max(failed_size // 2, 1), min(self._width, failed_size // 2)
            self._replay = self._new_replay()
            fallback_log.warning("The GPU ran out of memory; going on with batches of %d", self.batch_size)
        torch.cuda.empty_cache()

    def _new_replay(self) -> Replay | None:
        network = self._model.network
        return Replay(network, width=self._width) if network is not None and self._width else None


def _sizes(model: Model) -> tuple[int, int]:
    """Returns how many frames make a batch, and how many of them run side by side."""
    if model.device.type != "cuda":
        return CPU_BATCH, 0
    pixels, columns = math.prod(model.size_hw), len(model.names) + 5
    free_numbers = free_bytes(model.device) / model.dtype.itemsize
    predicted = pixels * ANCHORS_PER_PIXEL * columns
    # A pass holds its head's results several times over, and about four outputs of its first layer at a quarter size.
    channels = len(next(model.network.parameters())) if model.network is not None else 0
    width = power_of_two(free_numbers / 3 / (5 * predicted + pixels * channels), WIDTH)
    size = power_of_two(min(free_numbers / 4 / (3 * predicted + 5 * pixels), MAX_BATCH_PIXELS / pixels), MAX_BATCH)
    return size, min(width, size)
