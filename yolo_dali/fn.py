"""Operators for your own DALI graphs. Call them in a `@pipeline_def`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline, fn, math, types

from yolo_dali.loaders.batch import Batch
from yolo_dali.loaders.images import LoadImages
from yolo_dali.render.geometry import PAD_GREY, Geometry
from yolo_dali.runtime import arguments
from yolo_dali.sources.finding import Inputs

Node = Any  # DALI's own annotations do not cover arithmetic on its nodes.

ANY_SIZE = np.array([-1], np.int32)


class _Taps(NamedTuple):
    """The source pixels that make each output position on one axis, and their 11-bit weights."""

    shape: Node  # The number of taps, and the resized length.
    indices: Node
    weights: Node


def letterbox(
    images: Node,
    img_size: int | Sequence[int] = 640,
    stride: int = 32,
    auto: bool = True,
    *,
    return_geometry: bool = False,
    shape: Node = None,
) -> Node:
    """Turns uint8 HWC images into CHW, or FHWC sequences into FCHW, with YOLOv5's letterbox.

    Call it in a `@pipeline_def`. `img_size` is a number or [height, width]; `auto` pads only to a multiple of `stride`.

    With `return_geometry`, returns (images, scale, padding): for each sample, a float64 scale and
    the int32 (left, top) padding, both on the CPU.

    `shape` gives the images' shapes as a CPU node. Only DALI's older executor needs it, and only for
    images on the GPU, whose shapes it cannot read.
    """
    target_hw, stride = arguments.size_hw("img_size", img_size), arguments.whole("stride", stride)
    # Each operator costs DALI about the same however small its input is, so the two axes are worked out together.
    target = _constant(target_hw, np.int32)
    shape = images.shape(dtype=types.INT32) if shape is None else _int(shape)
    source_hw = _double(shape[-3:-1])
    ratios = target / source_hw
    scale = math.min(ratios[0], ratios[1])
    resized_hw = math.max(_nearest(source_hw * scale, 52), 1)
    padded_hw = target - (target - resized_hw) // stride * stride if auto else target

    channels = shape[-1:]
    frames = fn.reshape(images, shape=fn.cat(ANY_SIZE, shape[-3:]), layout="FHWC")  # An image is a sequence of one.
    quarters = _resized(frames, channels, *_taps(source_hw, resized_hw, max(target_hw)))
    padded = fn.crop_mirror_normalize(
        quarters,
        mean=-0.5,  # With this, rounding to the nearest takes a half upwards.
        std=4,
        dtype=types.UINT8,
        output_layout="FCHW",
        crop=fn.cast(padded_hw, dtype=types.FLOAT),
        rounding="truncate",
        out_of_bounds_policy="pad",
        fill_values=PAD_GREY,
    )
    output = fn.reshape(padded, shape=fn.cat(shape[:-3], channels, padded_hw))
    # The rank is known only at run time. Broadcasting labels an image CHW, and leaves a sequence FCHW.
    output = output | types.Constant(np.zeros((1, 1, 1), np.uint8), layout="CHW", device=images.device)
    return (output, scale, ((padded_hw - resized_hw) // 2)[::-1]) if return_geometry else output


def _resized(frames: Node, channels: Node, rows: _Taps, columns: _Taps) -> Node:
    """Resizes FHWC as render.cu's `blend` does, into FCHW that counts quarters of a level."""
    by_row = _take(fn.transpose(frames, perm=[1, 0, 2, 3], output_layout="FABC"), rows)
    by_column = _take(fn.transpose(by_row, perm=[2, 1, 3, 0], output_layout="FABC"), columns)
    by_column = fn.reshape(by_column, shape=fn.cat(columns.shape, ANY_SIZE))
    lines = fn.reductions.sum(by_column * fn.reshape(columns.weights, src_dims=[1, 2, -1]), axes=0, dtype=types.INT32)
    lines = fn.reshape(lines // 16, shape=fn.cat(columns.shape[1:], ANY_SIZE, channels, rows.shape))
    blended = fn.reductions.sum(lines * rows.weights // 65536, axes=3, dtype=types.INT32)
    return fn.transpose(blended, perm=[1, 2, 3, 0], output_layout="FCHW")


def _take(data: Node, taps: _Taps) -> Node:
    """Gathers along the first axis. DALI can do that only to frames, so the axis has to be labelled F."""
    return fn.sequence_rearrange(data, new_order=fn.reshape(taps.indices, shape=[-1]))


def _taps(source_hw: Node, resized_hw: Node, longest: int) -> list[_Taps]:
    """Works out render.cu's `tap` for rows and columns, in the same mix of double and float, as (axis, tap, place)."""
    source, resized = (fn.reshape(sides, shape=[2, 1, 1]) for sides in (source_hw, resized_hw))
    last = source - 1
    position = _constant(np.arange(longest) + 0.5) * (1 / (resized / source)) - 0.5
    position = fn.cast(math.min(position, last + _constant([[[np.inf]], [[0]]])), dtype=types.FLOAT)
    first = math.floor(position)
    fraction = position - first
    indices = _int(math.clamp(first + _constant([[0], [1]]), 0, last))
    weights = _nearest(fraction * _constant([[-2048], [2048]]) + _constant([[2048], [0]]), 23)
    # If the first position lies on a pixel, then all do, as from 1920 to 640, and the second tap has no weight.
    shapes = fn.stack((fraction[:, 0, 0] > 0) + 1, resized_hw, axis=1)

    def on_axis(axis: int) -> _Taps:
        shape = shapes[axis]
        bounds = {"start": [axis, 0, 0], "shape": fn.cat(np.array([1], np.int32), shape), "axes": [0, 1, 2]}
        return _Taps(shape, fn.slice(indices, **bounds), fn.slice(weights, **bounds))

    return [on_axis(0), on_axis(1)]


def _nearest(value: Node, fraction_bits: int) -> Node:
    """Rounds half to even, which DALI's cast does not. At this magnitude, the value's type has no fraction left."""
    return _int(value + 1.5 * 2**fraction_bits - 1.5 * 2**fraction_bits)


def _constant(value: Any, dtype: type = np.float32) -> Node:
    return types.Constant(np.array(value, dtype), device="cpu")


def _double(value: Node) -> Node:
    return fn.cast(value, dtype=types.FLOAT64)


def _int(value: Node) -> Node:
    return fn.cast(value, dtype=types.INT32)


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
