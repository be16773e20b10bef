"""Compares every frame of a workload with OpenCV's, outside the timed runs."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from yolo_dali import LoadImages
from yolo_dali.cli import plain_opencv
from yolo_dali.cli.bench.contenders import BATCH
from yolo_dali.cli.difference import differing_bytes
from yolo_dali.cores import usable_cores
from yolo_dali.render.pictures import Pixels

NOTHING = np.empty(0, np.uint8)
SMALL_FILE_BYTES, SMALL_FILES_AT_ONCE, FRAMES_READ_AHEAD = 2**21, 8, 60


def count_differences(files: Sequence[str], device: torch.device) -> list[list[int]]:
    """Returns [differing, compared] bytes for `batches()`, then for the tuples with their originals."""
    totals = np.zeros((2, 2), np.int64)
    with LoadImages(files, device=device) as batched, LoadImages(files, device=device) as plain:
        images = (image for batch in batched.batches(BATCH) for image in batch.images.cpu().numpy())
        with ThreadPoolExecutor(usable_cores()) as pool:
            pending: deque[Future[list[list[int]]]] = deque()
            for frame in itertools.zip_longest(_expected(plain.files, pool), images, plain):
                pending.append(pool.submit(_compare, *frame))
                if len(pending) > usable_cores():
                    totals += pending.popleft().result()
            totals += sum(np.array(future.result()) for future in pending)
    return [list(map(int, row)) for row in totals]


def _expected(files: Sequence[str], pool: ThreadPoolExecutor) -> Iterator[Pixels]:
    for is_small, run in itertools.groupby(files, lambda file: os.path.getsize(file) < SMALL_FILE_BYTES):
        while group := list(itertools.islice(run, SMALL_FILES_AT_ONCE)):
            readers = map(plain_opencv.frames, group)
            yield from itertools.chain.from_iterable(pool.map(_started, readers) if is_small else readers)


def _started(frames: Iterator[Pixels]) -> Iterator[Pixels]:
    return itertools.chain(list(itertools.islice(frames, FRAMES_READ_AHEAD)), frames)


def _compare(original: Pixels | None, batched: Pixels | None, item: Any) -> list[list[int]]:
    """A frame that one side lacks counts as differing in all its bytes."""
    original, expected = (NOTHING, NOTHING) if original is None else (original, plain_opencv.model_input(original))
    image, shown = item[1:3] if item else (NOTHING, NOTHING)
    return [
        [differing_bytes(NOTHING if batched is None else batched, expected), expected.size],
        [differing_bytes(image, expected) + differing_bytes(shown, original), expected.size + original.size],
    ]
