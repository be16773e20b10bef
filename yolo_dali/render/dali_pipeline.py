"""The DALI pipeline that finishes every letterbox, on the GPU and on the host alike."""

# mypy: disallow-untyped-decorators=false

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, pipeline_def, types

from yolo_dali.render.geometry import PAD_GREY
from yolo_dali.runtime.errors import CardFailure
from yolo_dali.runtime.forks import leak, leak_at_fork

MAX_SAMPLES = 256

_built: weakref.WeakSet[Pipeline] = weakref.WeakSet()


# The loader's threads already run ahead of the caller, and the synchronous executor costs half as much as the others.
@pipeline_def(batch_size=MAX_SAMPLES, num_threads=1, exec_async=False, exec_pipelined=False, exec_dynamic=False)
def pad_and_permute(device: str) -> Any:
    resized = fn.external_source(name="resized", device=device, layout="HWC", no_copy=True)
    padded_hw = fn.external_source(name="padded_hw")
    return fn.crop_mirror_normalize(
        resized,
        crop=padded_hw,  # A window that is larger than the picture, and centred on it.
        rounding="truncate",  # An odd pixel of padding goes to the bottom or the right.
        out_of_bounds_policy="pad",
        fill_values=PAD_GREY,
        output_layout="CHW",
        dtype=types.UINT8,
    )


class Pipelines:
    """Lends each thread a pipeline. One is built when none is idle, and dropped after an error, which ruins it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: list[Pipeline] = []

    @contextlib.contextmanager
    def running(self, resized: Any, padded_hw: Any, stream: int | None = None) -> Iterator[Any]:
        """Gives the letterboxes of complete (H, W, 3) pictures. They are DALI's, so copy them within the block."""
        try:
            pipeline = self._take()
            pipeline.feed_input("resized", resized, cuda_stream=stream)
            (letterboxes,) = pipeline.run(padded_hw=np.array(padded_hw, np.float32))
        except RuntimeError as error:
            raise CardFailure.of(f"DALI failed: {' '.join(str(error).split())}") from None
        yield letterboxes
        self._idle.append(pipeline)

    def release(self) -> None:
        self._idle.clear()

    def _take(self) -> Pipeline:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        device = "gpu" if self._device.type == "cuda" else "cpu"
        pipeline = pad_and_permute(device, device_id=self._device.index, prefetch_queue_depth=1)
        pipeline.build()
        _built.add(pipeline)
        leak_at_fork(pipeline)
        return pipeline


def _disown_pipelines() -> None:
    """Leaks the inherited pipelines. At a forked child's exit, DALI would wait for threads that are not there."""
    for pipeline in _built:
        leak(pipeline._pipe)
        pipeline._pipe = None


os.register_at_fork(after_in_child=_disown_pipelines)
