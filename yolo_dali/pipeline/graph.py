"""The DALI pipelines: pictures in, padded RGB CHW letterboxes out, a batch at a time."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.python_function_plugin import current_dali_stream
from nvidia.dali.tensors import TensorCPU, TensorGPU, TensorListGPU
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined, unused-ignore]

from yolo_dali.geometry import Geometry
from yolo_dali.gpu.card import Card
from yolo_dali.gpu.draw import DrawJob
from yolo_dali.picture import Picture, Pixels
from yolo_dali.pipeline.region import Region, allocate
from yolo_dali.resize import letterbox_on_host
from yolo_dali.threads import leak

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


class CardGraph:
    """One launch of the fused kernel per batch. Use it inside `card.working()`."""

    def __init__(self, card: Card, batch_size: int) -> None:
        on_gpu = card.device.type == "cuda"  # The parity suite's emulated card is not.
        sample_type = TensorGPU if on_gpu else TensorCPU
        jobs: list[DrawJob] = []
        canvases = [card.empty(0)] * batch_size

        def render_batch(capsules: list[Any]) -> list[Any]:
            samples = [sample_type(capsule) for capsule in capsules]
            card.launch(
                [job._replace(source_address=sample.data_ptr()) for job, sample in zip(jobs, samples, strict=True)],
                current_dali_stream() if on_gpu else 0,
            )
            return [to_dlpack(canvas) for canvas in canvases[: len(jobs)]]

        self._card, self._on_gpu, self._jobs, self._canvases = card, on_gpu, jobs, canvases
        self._pipeline = _build(render_batch, batch_size, card.device)

    def run(self, pictures: Sequence[Picture], geometries: Sequence[Geometry], stream: int) -> list[Region]:
        """The results are complete once the stream is."""
        card, canvases = self._card, self._canvases
        sources = [card.upload(p.planes).view(-1) if p.on_host else p.planes for p in pictures]
        results = allocate(card, [(3, *geometry.output_hw) for geometry in geometries])
        for index, result in enumerate(results):
            if canvases[index].numel() != result.nbytes:
                canvases[index] = card.empty(result.nbytes)
        self._jobs[:] = [
            DrawJob(0, canvas.data_ptr(), picture.format, geometry, planar_rgb=True)
            for picture, geometry, canvas in zip(pictures, geometries, canvases, strict=False)
        ]
        if self._on_gpu:
            # Plain capsules, because the pictures are complete: torch's own export would synchronise each.
            batch = TensorListGPU([TensorGPU(to_dlpack(source)) for source in sources])
            self._pipeline.feed_input("pictures", batch, cuda_stream=stream)
        else:
            self._pipeline.feed_input("pictures", [source.numpy() for source in sources])
        (outputs,) = self._pipeline.run()
        # DALI reuses its output buffers in the next iteration.
        order = {"cuda_stream": ctypes.c_void_p(stream), "non_blocking": True} if self._on_gpu else {}
        outputs.copy_to_external(ctypes.c_void_p(results[0].address), **order)
        return results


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
        pictures = fn.external_source(name="pictures", device="gpu" if on_gpu else "cpu", no_copy=not on_gpu)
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
