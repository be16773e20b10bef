"""The jobs that read still images: on the GPU where that is exact, and otherwise with OpenCV."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from yolo_dali.decoders import jpeg_decoder, opencv_image
from yolo_dali.decoders.events import Decoded, Decoder, Event, Rendered, Routed
from yolo_dali.decoders.fallback import FIRST_CHOICE, Situation, attempt, successor
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.device.card import Card, PinnedBlocks
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.ordered import Events, Job
from yolo_dali.render.placement import Placement, upload
from yolo_dali.render.renderer import HOST_RUN_BYTES
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.sources.memory import Source

CARD_THREADS, MAX_OPENCV_THREADS = 4, 32
MAX_IMAGES_PER_JOB, OPENCV_IMAGES_PER_JOB = 256, 6
RARE_SHARE = 0.02  # OpenCV gets all cores for a larger share of the files.
# A batch costs some 4 ms that no other can overlap, so it must be large, and few images are not worth splitting.
MAX_JOB_BYTES, UNSPLIT_IMAGES = 960 * 2**20, 32
MAX_ARRAY_SAMPLES = 48 * 2**20  # The BGR of two runs is on the host at once.
BYTES_PER_SAMPLE = 3  # A sample takes one byte, and its coefficient two.
STAGING_BYTES, STAGING_BYTES_PER_FILE = 64 * 2**20, 4 * 2**20
MAX_WAITING_BYTES, MAX_UPLOADED_BYTES = 4 * 2**20, 48 * 2**20  # Of the pictures that share a run of DALI on the GPU.

Image = tuple[int, Source]  # The number is its index among the files.
_successor = functools.partial(successor, FIRST_CHOICE, situation=Situation.STILL_IMAGE)


class ImageJobs:
    """Files tend to be like their neighbours, so each job is sized by what the latest ones have met."""

    def __init__(self, placement: Placement, finisher: Finisher, budget_bytes: int) -> None:
        self._placement, self._finisher, self._budget_bytes = placement, finisher, budget_bytes
        self._job_bytes = min(budget_bytes // (3 * CARD_THREADS), MAX_JOB_BYTES)
        self._batch_bytes = max(self._job_bytes // BYTES_PER_SAMPLE, 1)
        if finisher.outputs.arrays:
            self._batch_bytes = min(self._batch_bytes, MAX_ARRAY_SAMPLES)
        self._host_bytes = min(budget_bytes // 96, MAX_WAITING_BYTES if finisher.upload_card else HOST_RUN_BYTES)
        self._uploaded_bytes = min(self._batch_bytes, MAX_UPLOADED_BYTES)
        self._spare = None if finisher.outputs.arrays or finisher.upload_card else SpareFrames()
        self._batch_files, self._opencv_share = math.inf, 0.0  # These tell what the latest images were like.

    def jobs(self, images: Sequence[Image]) -> Iterator[Job]:
        cores, start, outputs = min(usable_cores(), MAX_OPENCV_THREADS), 0, self._finisher.outputs
        if len(images) > 1:
            first = images[0][1]
            self._opencv_share = float(_is_array(first) or isinstance(attempt(self._peek, first), NotExact))
        while start < len(images):
            letterbox_bytes = 3 * math.prod(outputs.fit.target_hw) * (outputs.cropping.most if outputs.cropping else 1)
            most = min(self._batch_files, self._batch_bytes / letterbox_bytes, MAX_IMAGES_PER_JOB)
            if (share := self._opencv_share) > RARE_SHARE:
                # With more threads than cores, one that holds the interpreter lock is often put aside, and all wait.
                threads, nbytes = max(cores, 2), min(self._job_bytes, int(self._budget_bytes / 96 / share))
                even_share = (len(images) - start) / threads / 2  # The last jobs are short, so all end together.
                most = min(most, OPENCV_IMAGES_PER_JOB / share, even_share)
            else:
                threads, nbytes = CARD_THREADS, self._job_bytes
                most = min(most, max(math.ceil(len(images) / threads), UNSPLIT_IMAGES))
            own = images[start : start + max(int(most), 1)]
            yield Job(own[0][0], functools.partial(self._read, own), nbytes, 2 * nbytes, threads)
            start += len(own)

    def _peek(self, source: Source) -> None:
        """Learns from an image's headers how many files and crops to expect. Raises if the GPU would refuse it."""
        ((pixels, reason),) = self._staged([source]).files
        if reason or not pixels:
            raise NotExact(reason)
        if cropping := self._finisher.outputs.cropping:
            cropping.of(pixels.shown_hw)

    def _read(self, images: Sequence[Image]) -> Events:
        while images:
            for kind, stretch in itertools.groupby(self._on_card(images), type):
                alike = list(stretch)
                if kind is Rendered:
                    yield from (Routed(images[0][0], Decoder("nvjpeg")), *alike)
                    images = images[sum(len(run.files) for run in alike) :]
                else:
                    yield from self._with_opencv(images[: len(alike)], alike)
                    images = images[len(alike) :]

    def _on_card(self, images: Sequence[Image]) -> list[Any]:
        """Returns the finished runs of as many images as make a batch, and a `Decoder` for each that the host reads."""
        sources = list(next(itertools.groupby((source for _, source in images), _is_array))[1])

        def decode() -> list[Any]:
            card, in_order = self._placement.decoding_card(), self._finisher.outputs.in_order
            if _is_array(sources[0]):
                return [Decoder("array")] * len(sources)
            return self._finished(jpeg_decoder.decode(card, self._staged(sources), images[0][0], in_order))

        outcomes = [outcome] * len(sources) if isinstance(outcome := attempt(decode), NotExact) else outcome
        left = sum(not isinstance(each, Rendered) for each in outcomes)
        count = left + sum(len(each.files) for each in outcomes if isinstance(each, Rendered))
        self._opencv_share = (self._opencv_share + left / count) / 2
        return [_successor(each) if isinstance(each, NotExact) else each for each in outcomes]

    def _staged(self, sources: Sequence[Source]) -> jpeg_decoder.Staged:
        card, capacity = self._placement.decoding_card(), min(STAGING_BYTES, STAGING_BYTES_PER_FILE * len(sources))
        files: list[Any] = [source if isinstance(source, str) else source.content for source in sources]
        with card.working():
            staged = jpeg_decoder.read(files, card.keep(PinnedBlocks).array, capacity, self._batch_bytes)
        # The estimate has a margin, since a job that overfills its batch ends with a tiny one.
        fullness = 1.1 * max(staged.totals.samples / self._batch_bytes, staged.totals.used_bytes / STAGING_BYTES)
        self._batch_files = staged.totals.files / fullness if fullness else math.inf
        if staged.totals.plans:
            card.keep(jpeg_decoder.require_exact_jpeg)
        return staged

    def _with_opencv(self, images: Sequence[Image], routes: list[Decoder]) -> Iterator[Event]:
        while images:
            # If the GPU fails after an upload, the host no longer has those pictures, and reads them again.
            outcome = attempt(self._opencv_batch, images, routes, self._finisher.upload_card)
            count, events = self._opencv_batch(images, routes, None) if isinstance(outcome, NotExact) else outcome
            images, routes = images[count:], routes[count:]
            yield from events

    def _opencv_batch(self, images: Sequence[Image], routes: list[Decoder], card: Card | None) -> tuple[int, list[Any]]:
        """Reads as many images as share a run of DALI. Returns their number and their finished events."""
        events: list[Event] = []
        count = host_bytes = card_bytes = 0
        while count < len(images) and host_bytes <= self._host_bytes and card_bytes <= self._uploaded_bytes:
            try:
                events += opencv_image.read(*images[count], routes[count], self._spare)
            except Exception:
                if not count:
                    raise
                break  # The error comes again in the next batch, after the images before it.
            count += 1
            if isinstance(run := events[-1], Decoded) and card and run.pictures.nbytes > self._host_bytes:
                (run.pictures,) = upload(card, [run.pictures])  # The next picture then reuses its memory on the host.
                card_bytes += run.pictures.nbytes
            elif isinstance(run, Decoded):
                host_bytes += run.pictures.nbytes
        return count, self._finished(events)

    def _finished(self, events: Sequence[Any]) -> list[Any]:
        finished = iter(self._finisher.finish([event for event in events if isinstance(event, Decoded)]))
        return [next(finished) if isinstance(event, Decoded) else event for event in events]


def _is_array(source: Source) -> bool:
    return not isinstance(source, str) and isinstance(source.content, np.ndarray)
