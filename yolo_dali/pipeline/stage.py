"""The DALI pipelines: pictures in, padded RGB CHW letterboxes out, a batch at a time."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.python_function_plugin import current_dali_stream
from nvidia.dali.tensors import TensorCPU, TensorGPU, TensorListGPU
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined, unused-ignore]

from yolo_dali.device.card import Card
from yolo_dali.forks import leak
from yolo_dali.pipeline.region import Region, allocate
from yolo_dali.render.draw import DrawJob
from yolo_dali.render.geometry import Geometry
from yolo_dali.render.letterbox import letterbox_on_host
from yolo_dali.render.pictures import Picture, PixelFormat, Pixels

_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()


class HostGraph:
    """For pictures that OpenCV decoded."""

    def __init__(self, batch_size: int) -> None:
        geometries: list[Geometry] = []

        def letterbox_batch(samples: list[Any]) -> list[Any]:
            outputs = []
            for sample, geometry in zip(samples, geometries, strict=True):
                planes = np.empty((3, *geometry.output_hw), np.uint8)
                cv2.split(letterbox_on_host(from_dlpack(sample).numpy(), geometry), list(planes[::-1]))
                outputs.append(planes.__dlpack__())
            return outputs

        self._geometries = geometries
        self._pipeline = _build(letterbox_batch, batch_size, torch.device("cpu"))

    def run(self, pictures: Sequence[Picture], geometries: Sequence[Geometry]) -> list[Pixels]:
        self._geometries[:] = geometries
        (outputs,) = self._pipeline.run(pictures=[picture.data for picture in pictures])
        return [np.array(outputs[index]) for index in range(len(pictures))]


class _Order(NamedTuple):
    """What the card's operator is to draw: each picture's format, its geometry, and its offset on the canvas."""

    canvas: torch.Tensor
    placements: list[tuple[PixelFormat, Geometry, int]]


class CardGraph:
    """Runs the fused kernel on a batch. Use it inside `card.working()`.

    A batch travels as one packed sample, because DALI makes several calls to the driver for each.
    """

    def __init__(self, card: Card) -> None:
        on_gpu = card.device.type == "cuda"  # The parity suite's emulated card is not.
        sample_type = TensorGPU if on_gpu else TensorCPU
        orders: list[_Order] = []

        def render_batch(capsules: list[Any]) -> list[Any]:
            packed, (canvas, placements) = sample_type(capsules[0]), orders.pop()
            source, output, jobs = packed.data_ptr(), canvas.data_ptr(), []
            for pixels, geometry, offset in placements:
                jobs.append(DrawJob(source, output + offset, pixels, geometry, planar_rgb=True))
                source += pixels.nbytes
            card.launch(jobs, current_dali_stream() if on_gpu else 0)
            return [to_dlpack(canvas)]

        self._card, self._on_gpu, self._orders = card, on_gpu, orders
        self._pipeline = _build(render_batch, 1, card.device)
        self._canvas: torch.Tensor | None = None
        self.peak_bytes = 0  # DALI keeps its last input, and a buffer for its largest output.

    def run(self, pictures: Sequence[Picture], geometries: Sequence[Geometry], stream: int) -> list[Region]:
        """The results are complete once the stream is."""
        card = self._card
        results = allocate(card, [(3, *geometry.output_hw) for geometry in geometries])
        packed = card.gather([card.upload(p.planes).view(-1) if p.on_host else p.planes for p in pictures])
        self._canvas = card.empty(results[0].buffer.numel())  # DALI may still read it after the operator returns.
        self.peak_bytes = max(self.peak_bytes, packed.numel(), self._canvas.numel())
        placements = zip([p.format for p in pictures], geometries, [r.offset for r in results], strict=True)
        self._orders.append(_Order(self._canvas, list(placements)))
        if self._on_gpu:
            # A plain capsule, because the buffer is complete: torch's own export would synchronise.
            self._pipeline.feed_input("pictures", TensorListGPU(to_dlpack(packed[None])), cuda_stream=stream)
        else:
            self._pipeline.feed_input("pictures", [packed.numpy()])
        (outputs,) = self._pipeline.run()
        # DALI reuses its output buffer in the next iteration.
        order = {"cuda_stream": ctypes.c_void_p(stream), "non_blocking": True} if self._on_gpu else {}
        outputs.copy_to_external(ctypes.c_void_p(results[0].address), **order)
        return results

    def drop_canvas(self) -> None:
        """Call it once the last run's stream is idle."""
        self._canvas = None


def _build(operator: Callable[[list[Any]], list[Any]], batch_size: int, device: torch.device) -> Pipeline:
    """The operator must not refer to its pipeline, or neither is ever freed."""
    on_gpu = device.type == "cuda"
    # The caller's thread already runs ahead of the consumer, and this executor costs half as much.
    pipeline = Pipeline(
        batch_size=batch_size,
        num_threads=1,
        device_id=device.index if on_gpu else None,
        prefetch_queue_depth=1,
        exec_async=False,
        exec_pipelined=False,
        exec_dynamic=False,
    )
    with pipeline:
        pictures = fn.external_source(name="pictures", device="gpu" if on_gpu else "cpu", no_copy=True)
        pipeline.set_outputs(
            fn.dl_tensor_python_function(pictures, function=operator, batch_processing=True, synchronize_stream=False)
        )
    pipeline.build()
    _pipelines.add(pipeline)
    return pipeline


def _disown_pipelines() -> None:
    """At a forked child's exit, DALI would wait for threads that were not copied."""
    for pipeline in _pipelines:
        leak(pipeline._pipe)
        pipeline._pipe = None


os.register_at_fork(after_in_child=_disown_pipelines)
