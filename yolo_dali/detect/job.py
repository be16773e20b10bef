"""One run of detection. The model has the caller's thread; NMS, drawing and writing go on beside it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from yolo_dali.detect.feed import Named
from yolo_dali.detect.nms import Suppression
from yolo_dali.detect.output import Output, Prepared
from yolo_dali.limits import usable_cores

NMS_THREADS, MAX_DRAWING_THREADS = 4, 8

_per_thread = threading.local()


def written(
    batches: Iterable[Named], model: Callable[[torch.Tensor], Any], suppression: Suppression, output: Output
) -> Generator[list[Prepared], None, None]:
    """Yields each batch once it is on the disk. However it ends, what the model has seen is written and closed."""
    threads = min(usable_cores(), MAX_DRAWING_THREADS if output.needs_originals else NMS_THREADS)
    pending: deque[Future[list[Prepared]]] = deque()

    def write(prepared: Future[list[Prepared]], before: Future[Any] | None) -> list[Prepared]:
        if before:
            before.result()  # After a failure nothing is written, so that the results have no gap.
        output.write(prepared.result())
        return prepared.result()

    with ThreadPoolExecutor(threads) as preparers, ThreadPoolExecutor(1) as writer:
        try:
            for named in batches:
                results = model(named[0].images)
                predictions = results[0] if isinstance(results, (list, tuple)) else results
                ready = torch.cuda.current_stream(predictions.device).record_event() if predictions.is_cuda else None
                work = functools.partial(_prepared, named, predictions, ready, suppression, output)
                pending.append(writer.submit(write, preparers.submit(work), pending[-1] if pending else None))
                while pending and (len(pending) > threads or pending[0].done()):
                    yield pending.popleft().result()
        finally:
            closed = writer.submit(output.close)  # On that thread, a second Ctrl-C cannot cut it short.
        yield from (future.result() for future in pending)
        closed.result()


@torch.inference_mode()
def _prepared(
    named: Named, predictions: torch.Tensor, ready: Any, suppression: Suppression, output: Output
) -> list[Prepared]:
    batch, shots = named
    with _own_stream(predictions.device, ready):
        rows, counts = suppression(predictions)
        boxes = batch.to_source(rows, np.repeat(range(len(batch)), counts)).cpu().numpy()
        boxes[:, :4] = boxes[:, :4].round()
        each = np.split(boxes, np.cumsum(counts[:-1], dtype=int))
        sizes = [geometry.source_hw for geometry in batch.geometries]
        return list(map(output.prepare, shots, each, sizes, batch.originals or itertools.repeat(None)))


def _own_stream(device: torch.device, ready: Any) -> contextlib.AbstractContextManager[Any]:
    """NMS waits for the card often, and must not wait for the model's next batches."""
    if ready is None:
        return contextlib.nullcontext()
    if not hasattr(_per_thread, "stream"):
        _per_thread.stream = torch.cuda.Stream(device, priority=-1)
    _per_thread.stream.wait_event(ready)
    return torch.cuda.stream(_per_thread.stream)
