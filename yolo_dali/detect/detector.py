"""`Detector`: from any source to detect.py's boxes. The model runs one batch while the one before is suppressed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from yolo_dali.decoders.jpeg_decoder import MARKER_FILE
from yolo_dali.detect.feeds import AnyFeed, FileFeed, open_feed, states_of
from yolo_dali.detect.found import Found, Painter
from yolo_dali.detect.model import Model, ModelError, is_ultralytics, load_model
from yolo_dali.inference.nms import Thresholds, across_crops
from yolo_dali.inference.replay import WIDTH, Replay, free_bytes, power_of_two
from yolo_dali.loaders.base import NO_GPU, Device, Size
from yolo_dali.loaders.batch import Batch, one_behind, scaled
from yolo_dali.loaders.frame import LazyOriginal
from yolo_dali.loaders.images import LoadImages
from yolo_dali.render.geometry import Crops
from yolo_dali.runtime import arguments
from yolo_dali.runtime.logs import fallback_log

MAX_BATCH, MAX_BATCH_PIXELS = 32, 32 * 640 * 640
CPU_BATCH = 4  # On a CPU each frame runs alone, so a larger batch would only delay the results.
ANCHORS_PER_PIXEL = 1 / 16
USUAL_SIZE_HW = 640, 640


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


class Detector:
    """Finds the boxes that YOLOv5's detect.py or Ultralytics' `predict` finds, bit for bit, in any source.

        for found in Detector("yolov5s.pt")("videos/*.mp4", interval=0.5): print(found.timestamp, found.boxes)

    A setting of NMS that is None is taken from a torch.hub model, such as its `conf`, and otherwise has its default.

    Args:
        weights: A file that YOLOv5 loads, also an exported one; Ultralytics' detection weights; or a loaded model.
        img_size: A number or [height, width]. None takes 640, or the size at which an Ultralytics model was trained.
        conf_thres: The score that a box must pass. The default is 0.25.
        iou_thres: The overlap at which a box suppresses another. The default is 0.45, or 0.7 for Ultralytics.
        max_det: The most boxes in a frame. The default is 1,000, or 300 for Ultralytics.
        classes: The numbers of the classes to keep. The default is all.
        agnostic_nms: Lets boxes of different classes suppress each other.
        augment: Runs the model at several scales, frame by frame.
        half: Runs the model in fp16.
        dnn: Runs an ONNX model with OpenCV.
        data: A dataset's YAML, for the class names of an exported model.
        device: It is spelt as for `LoadImages`. None takes a GPU if there is one, and leaves a loaded YOLOv5 in place.
        yolov5: The folder of your YOLOv5. None takes the current folder, or the installed package.
        crops: Regions or tiles to detect in: boxes (x1, y1, x2, y2), or a function from (height, width) to such a list.
            The boxes come back on the whole picture, after one more NMS across a frame's crops.

    Attributes:
        names (dict[int, str]): Each class's name, by its number.
    """

    def __init__(
        self,
        weights: Any,
        img_size: Size | None = None,
        conf_thres: float | None = None,
        iou_thres: float | None = None,
        max_det: int | None = None,
        *,
        classes: Sequence[int] | None = None,
        agnostic_nms: bool | None = None,
        augment: bool = False,
        half: bool = False,
        dnn: bool = False,
        data: str | Path | None = None,
        device: Device = None,
        yolov5: str | Path | None = None,
        crops: Crops | None = None,
    ) -> None:
        given = Thresholds.checked(conf_thres, iou_thres, classes, agnostic_nms, max_det)
        size_hw = None if img_size is None else arguments.size_hw("img_size", img_size)
        weights = weights._model if isinstance(weights, Replay) else weights
        sole = weights[0] if isinstance(weights, list | tuple) and len(weights) == 1 else weights
        is_from_ultralytics = is_ultralytics(sole)
        is_loaded_yolov5 = isinstance(weights, torch.nn.Module) and not is_from_ultralytics
        place = None if is_loaded_yolov5 and arguments.leaves_device_open(device) else arguments.device(device)
        if place and place.type == "cpu" and arguments.leaves_device_open(device):
            fallback_log.warning("The CPU does all the work, because %s; `yolo-dali doctor` says why", NO_GPU)
        with ThreadPoolExecutor(1, "yolo_dali compiling") as thread:
            thread.submit(_prepare_gpu, place)  # If this fails, a loader meets the failure again and reports it.
            if is_from_ultralytics:
                self.model = _load_ultralytics(sole, place, size_hw, half, augment)
            else:
                self.model = load_model(
                    weights, device=place, img_size=size_hw or USUAL_SIZE_HW, half=half, dnn=dnn, data=data,
                    augment=augment, yolov5=None if yolov5 is None else Path(yolov5),
                )  # fmt: skip
        self.names, self.device = self.model.names, self.model.device
        self.thresholds, self._crops = given.completed_by(self.model.thresholds), crops
        self.inference = Inference(self.model, self.thresholds)
        self.painter = Painter(self.model.library.Annotator, self.model.library.colors, self.names)

    def __call__(
        self, source: Any, *, originals: bool | None = None, crops: Crops | None = None, **settings: Any
    ) -> Detections:
        """Opens a source, and returns an iterator with a `Found` for each frame.

        Args:
            source: Whatever a loader takes, a file's URL, or "screen". A list keeps its order.
            originals: With None, a result's picture can be had until you take the next result. True keeps it for as
                long as the result, in GPU memory. False never keeps it, which takes the least memory.
            crops: Takes the place of the constructor's `crops` for this call.
            **settings: Arguments for `LoadImages` or `LoadStreams`, such as `interval`, `on_error` or `buffer`.
        """
        given = {name: value for name, value in settings.items() if value is not None}
        if fixed := given.keys() & self.model.loader_settings():
            raise TypeError(f"{min(fixed)} follows from the Detector and its model, so a call cannot set it")
        feed = open_feed(source, **self.model.loader_settings(), **given)
        return Detections(feed, self, originals, self._crops if crops is None else crops)


class Detections(Iterator[Found], AbstractContextManager["Detections"]):
    """What a `Detector` returns: an iterator of `Found` in the frames' order. Its `loader` reads the source."""

    def __init__(self, feed: AnyFeed, detector: Detector, originals: bool | None, crops: Crops | None = None) -> None:
        self._feed, self.loader = feed, feed.loader
        self._results = _in_order(_numbered(feed, detector, originals is not False, crops), bool(originals))

    @property
    def skipped(self) -> dict[str, str]:
        """Maps each source that has given no frame to the cause."""
        return self._causes(0)

    @property
    def damaged(self) -> dict[str, str]:
        """Maps each source that has lost some frames to the cause."""
        return self._causes(1)

    @property
    def dropped(self) -> dict[str, int]:
        """Counts each camera's frames that got no result, because they came faster than they were taken."""
        return {camera.name: camera.dropped for camera in states_of(self._feed) if camera.dropped}

    def __next__(self) -> Found:
        return next(self._results)

    def close(self) -> None:
        """Stops reading, as leaving a `with` block does. Any thread may call it."""
        self.loader.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _causes(self, kind: int) -> dict[str, str]:
        return {name: cause for name in self._feed.names if (cause := self._feed.causes(name)[kind])}


def _load_ultralytics(weights: Any, *settings: Any) -> Model:
    try:
        from yolo_dali.ultralytics.choice import why_too_old
    except ImportError as error:
        raise ModelError(f"these are Ultralytics' weights, and it cannot be imported: {error}") from None
    if reason := why_too_old():
        raise ModelError(f"these are Ultralytics' weights, but {reason}")
    from yolo_dali.detect.ultralytics_model import UltralyticsModel

    return UltralyticsModel(weights, *settings)


def _numbered(feed: AnyFeed, detector: Detector, originals: bool, crops: Crops | None) -> Iterator[tuple[int, Found]]:
    """Yields each frame's result with its place in the pass. Still images come out of order, grouped by shape."""
    by_crop: dict[tuple[str, int], list[np.ndarray]] = {}  # A frame's crops may lie in several batches.
    count = itertools.count()
    with feed.loader:
        batches = feed.batches(detector.inference.batch_size, originals, crops)
        # A camera's results must not wait for its next frame.
        for batch, row, boxes in detector.inference.boxes_of(batches, overlaps=isinstance(feed, FileFeed)):
            path, number, geometry = batch.paths[row], batch.frame_numbers[row], batch.geometries[row]
            if geometry.crop_count > 1:
                by_crop.setdefault((path, number), []).append(boxes)
                if len(by_crop[path, number]) < geometry.crop_count:
                    continue
                boxes = across_crops(by_crop.pop((path, number)), detector.thresholds)
            original = LazyOriginal(batch.originals[row]) if originals else None
            found = Found(
                path, number, batch.timestamps[row], boxes, geometry.whole_hw or geometry.source_hw,
                batch.fps[row], original, detector.names, detector.painter,
            )  # fmt: skip
            yield batch.indices[row] if batch.indices and crops is None else next(count), found


def _in_order(numbered: Iterator[tuple[int, Found]], keeps_originals: bool) -> Iterator[Found]:
    early: dict[int, Found] = {}
    due = 0
    for index, found in numbered:
        early[index] = found
        while (next_found := early.pop(due, None)) is not None:
            yield next_found
            due += 1
            if not keeps_originals and next_found._picture and next_found._picture.unread:
                next_found._picture = None  # Kept results would fill the card.


def _prepare_gpu(device: torch.device | None) -> None:
    """Reads a tiny JPEG while YOLOv5 is imported. That starts CUDA, compiles the kernels and builds DALI's pipeline."""
    if device and device.type == "cuda":
        with LoadImages(MARKER_FILE, 32, device=device, fallback=False) as loader:
            next(loader.batches(1))
