"""Compares every frame of a workload with OpenCV's, outside the timed runs."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import BATCH, graph_outputs, stacked
from yolo_dali import LoadImages
from yolo_dali.cli import plain_opencv
from yolo_dali.cli.comparison import differing_bytes
from yolo_dali.runtime.limits import usable_cores

NOTHING = np.empty(0, np.uint8)

Expected = tuple[np.ndarray, np.ndarray]  # `im` and `im0`.


def read_expected(files: Iterable[str], auto: bool = True) -> Iterator[Expected]:
    images = (sample.image for file in files for sample in plain_opencv.samples(file))
    return ((plain_opencv.model_input(image, auto=auto), image) for image in images)


def in_batches(
    files: Sequence[str],
    device: torch.device,
    expected: Iterable[Expected],
    originals: bool = True,
    crops: Any = None,
    **settings: Any,
) -> tuple[int, int]:
    """Returns the differing and the compared bytes of `im`."""
    with LoadImages(files, device=device, **settings) as loader:
        batches = loader.batches(BATCH, originals=originals, crops=crops)
        return _count(([image] for batch in batches for image in batch.images.cpu().numpy()), (e[:1] for e in expected))


def in_tuples(files: Sequence[str], device: torch.device, expected: Iterable[Expected]) -> tuple[int, int]:
    """Returns the differing and the compared bytes of `im` and `im0`."""
    with LoadImages(files, device=device) as loader:
        return _count((item[1:3] for item in loader), expected)


def in_graph(graph: Callable[[Any], Any], images: Sequence[np.ndarray], device: torch.device) -> tuple[int, int]:
    """Returns the differing and the compared bytes of a DALI graph's letterboxes, which keep the order BGR."""
    outputs = graph_outputs(graph, images, device)  # It owns the pipeline, which must outlive the copy.
    actual = stacked(next(outputs)).flip(1).cpu().numpy()
    expected = np.stack([plain_opencv.model_input(image) for image in images])
    return differing_bytes(actual, expected), expected.size


def on_device(
    files: Sequence[str], made_of: Sequence[str], device: torch.device, limit_seconds: float, in_order: bool = True
) -> tuple[int, int]:
    """Does what `in_batches` does, on the device and within a time limit, for files that repeat a few frames."""
    loops = {file: [torch.from_numpy(im).to(device) for im, _ in read_expected([file])] for file in set(made_of)}
    missing = dict(enumerate(image for file in made_of for image in loops[file]))
    nothing, deadline = torch.from_numpy(NOTHING), time.monotonic() + limit_seconds
    differing = compared = 0
    with LoadImages(files, device=device) as loader:
        for batch in loader.batches(BATCH, in_order=in_order):
            expected = [missing.pop(index, nothing) for index in batch.indices]
            compared += batch.images.numel()
            if all(image.shape == batch.images.shape[1:] for image in expected):
                differing += int(torch.count_nonzero(batch.images != torch.stack(expected)))
            else:
                differing += batch.images.numel()
            if time.monotonic() > deadline:
                return differing, compared
    missing_bytes = sum(image.numel() for image in missing.values())
    return differing + missing_bytes, compared + missing_bytes


def _count(actual: Iterable[Sequence[np.ndarray]], expected: Iterable[Sequence[np.ndarray]]) -> tuple[int, int]:
    totals = np.zeros(2, np.int64)
    with ThreadPoolExecutor(usable_cores()) as pool:
        pending: deque[Future[tuple[int, int]]] = deque()
        for frame in itertools.zip_longest(actual, expected, fillvalue=()):
            pending.append(pool.submit(_compare, *frame))
            if len(pending) > usable_cores():
                totals += pending.popleft().result()
        for future in pending:
            totals += future.result()
    return int(totals[0]), int(totals[1])


def _compare(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> tuple[int, int]:
    """A frame that one side lacks counts as differing in all its bytes."""
    pairs = list(itertools.zip_longest(actual, expected, fillvalue=NOTHING))
    return sum(itertools.starmap(differing_bytes, pairs)), sum(image.size for image in expected)
