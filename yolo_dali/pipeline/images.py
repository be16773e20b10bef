"""Shares still images out among jobs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from yolo_dali.decoders.opencv_image import OpenCvImages
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.image_reader import ImageReader
from yolo_dali.pipeline.ordered import Job
from yolo_dali.render.placement import Placement
from yolo_dali.render.renderer import HOST_RUN_BYTES
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.sources.memory import Source

CARD_THREADS = 4
MAX_OPENCV_THREADS = 32
MAX_IMAGES_PER_JOB, OPENCV_IMAGES_PER_JOB = 256, 6
RARE_SHARE = 0.02  # OpenCV gets all cores for a larger share of the files.
# A batch costs some 4 ms that no other can overlap, so it must be large, and few images are not worth splitting.
MAX_JOB_BYTES, UNSPLIT_IMAGES = 960 * 2**20, 32
MAX_ARRAY_SAMPLES = 48 * 2**20  # The BGR of two runs is on the host at once.
BYTES_PER_SAMPLE = 3  # With its coefficient.
# Small pictures share a turn at DALI. A large one is uploaded at once, so that the next one reuses its memory.
UPLOADED_RUN_BYTES = 4 * 2**20

Image = tuple[int, Source]  # With its index among the files.


class ImageJobs:
    """Files tend to be like their neighbours, so each job is sized by what the latest ones have met."""

    def __init__(self, placement: Placement, finisher: Finisher, budget_bytes: int) -> None:
        self._outputs, self._budget_bytes = finisher.outputs, budget_bytes
        self._job_bytes = min(budget_bytes // (3 * CARD_THREADS), MAX_JOB_BYTES)
        self._batch_bytes = max(self._job_bytes // BYTES_PER_SAMPLE, 1)
        if finisher.outputs.arrays:
            self._batch_bytes = min(self._batch_bytes, MAX_ARRAY_SAMPLES)
        host_bytes = min(budget_bytes // 96, UPLOADED_RUN_BYTES if finisher.uploads else HOST_RUN_BYTES)
        spare = None if finisher.outputs.arrays or finisher.uploads else SpareFrames()
        self._reader = ImageReader(placement, finisher, self._batch_bytes, OpenCvImages(host_bytes, spare))

    def jobs(self, images: Sequence[Image]) -> Iterator[Job]:
        """The images are consecutive files."""
        cores, start, cropping = min(usable_cores(), MAX_OPENCV_THREADS), 0, self._outputs.cropping
        if len(images) > 1 and (size_hw := self._reader.peek(images[0][1])) and cropping:
            cropping.of(size_hw)  # Shows how many crops to expect.
        while start < len(images):
            letterbox_bytes = 3 * math.prod(self._outputs.fit.target_hw) * (cropping.most if cropping else 1)
            most = min(self._reader.batch_files, self._batch_bytes / letterbox_bytes, MAX_IMAGES_PER_JOB)
            if (share := self._reader.opencv_share) > RARE_SHARE:
                # With more threads than cores, one that holds the interpreter lock is often put aside, and all wait.
                threads, nbytes = max(cores, 2), min(self._job_bytes, int(self._budget_bytes / 96 / share))
                even_share = (len(images) - start) / threads / 2  # The last jobs are short, so all end together.
                most = min(most, OPENCV_IMAGES_PER_JOB / share, even_share)
            else:
                threads, nbytes = CARD_THREADS, self._job_bytes
                most = min(most, max(math.ceil(len(images) / threads), UNSPLIT_IMAGES))
            own = images[start : start + max(int(most), 1)]
            work = functools.partial(self._reader.read, own[0][0], [source for _, source in own])
            yield Job(own[0][0], work, nbytes, 2 * nbytes, threads)
            start += len(own)
