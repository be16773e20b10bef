"""`LoadImages` as the source of a DALI graph."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline, fn, types

from yolo_dali.loaders.batch import Batch
from yolo_dali.loaders.images import LoadImages
from yolo_dali.render.geometry import Geometry
from yolo_dali.sources.finding import Inputs


class Loaded(NamedTuple):
    """The nodes that `load_images` returns. Each has one sample for each frame, and all but `images` are on the CPU.

    Attributes:
        images: The letterboxes, as uint8 RGB CHW.
        geometry: Six int32: the original's height and width, the resized height and width, the top and left padding.
        file_index: An int64 index into `LoadImages(path).files`, whichever shard reads the file.
        frame_number: An int64, counted from 0 in each file.
        timestamp: The seconds into the video, as a float64.
    """

    images: Any
    geometry: Any
    file_index: Any
    frame_number: Any
    timestamp: Any


def load_images(path: Inputs, *arguments: Any, **settings: Any) -> Loaded:
    """Reads images and videos into a DALI graph, with the bytes that YOLOv5's `LoadImages` gives.

    Call it in a `@pipeline_def`, with the arguments of `LoadImages`. The images are on the pipeline's GPU if there is
    one, unless `device="cpu"`. `shard_id` and `num_shards` share the files out.

    An epoch is one pass over the files. It ends with `StopIteration`, and `reset()` starts the next. The last batch may
    be short. A batch also ends where the letterbox's shape changes, which it never does with `auto=False`.
    The pipeline cannot be serialised, because its source is Python.
    """
    if (pipeline := Pipeline.current()) is None:
        raise RuntimeError("load_images makes nodes of a DALI graph; call it in a @pipeline_def, or use LoadImages")
    if settings.get("device") in (None, "gpu"):
        is_open = settings.get("device") is None and pipeline.device_id is None
        settings["device"] = None if is_open else pipeline.device_id or 0
    loader = LoadImages(path, *arguments, **settings)
    if loader.transforms:
        raise ValueError("load_images gives letterboxes, so it takes no transforms; apply DALI's operators to them")
    epochs = _Epochs(loader, pipeline.max_batch_size)
    shard_id, num_shards = settings.get("shard_id", 0), settings.get("num_shards", 1)
    file_indices = {path: shard_id + index * num_shards for index, path in enumerate(loader.files)}

    def node(part: Callable[[Batch], Any], **description: Any) -> Any:
        return fn.external_source(lambda place: part(epochs.batch_at(place)), batch_info=True, **description)

    if loader.device.type == "cuda":
        images = node(lambda batch: batch.images, device="gpu", layout="CHW")
    else:  # As an array, because DALI starts CUDA for any tensor of torch's.
        images = node(lambda batch: batch.images.numpy(), layout="CHW")
    return Loaded(
        images,
        node(lambda batch: np.array(list(map(_numbers_of, batch.geometries)), np.int32)),
        node(lambda batch: np.array([file_indices[path] for path in batch.paths], np.int64)),
        node(lambda batch: np.array(batch.frame_numbers, np.int64)),
        node(lambda batch: np.array(batch.timestamps, np.float64)),
    )


def _numbers_of(geometry: Geometry) -> tuple[int, ...]:
    return *geometry.source_hw, *geometry.resized_hw, geometry.top, geometry.left


class _Epochs:
    """Gives every node of an iteration the same batch. DALI asks only the nodes that the graph uses."""

    def __init__(self, loader: LoadImages, batch_size: int) -> None:
        self._loader, self._batch_size = loader, batch_size
        self._batches: Iterator[Batch] = iter(())
        self._latest: dict[tuple[int, int], Batch] = {}  # The key is its epoch and iteration.

    def batch_at(self, place: types.BatchInfo) -> Batch:
        if (key := (place.epoch_idx, place.iteration)) not in self._latest:
            if place.iteration == 0:
                self._batches = self._loader.batches(self._batch_size, originals=False)
            self._latest = {key: next(self._batches)}
        return self._latest[key]
