"""The jobs that read still images: JPEG on the card where that is exact, and the rest with OpenCV."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from yolo_dali.decoders import jpeg_decoder, jpeg_files
from yolo_dali.decoders.events import Decoded, Decoder, Event, Rendered, Routed
from yolo_dali.decoders.opencv_image import read_image_file
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.device.pinned import PinnedBlocks
from yolo_dali.pipeline import fallback
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.ordered import Events, Job
from yolo_dali.pipeline.renderer import HOST_RUN_BYTES
from yolo_dali.render.pictures import Layout, Pictures, PixelFormat
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.sources.memory import Source
from yolo_dali.video.sampling import START

CARD_THREADS = 4
MAX_OPENCV_THREADS = 32
MAX_IMAGES_PER_JOB, OPENCV_IMAGES_PER_JOB = 256, 4
RARE_SHARE = 0.02  # OpenCV gets all cores for a larger share of the files.
# A batch costs some 4 ms that no other can overlap, so it must be large.
MAX_JOB_BYTES, STAGING_BYTES, STAGING_BYTES_PER_FILE = 960 * 2**20, 64 * 2**20, 4 * 2**20
MAX_ARRAY_SAMPLES = 48 * 2**20  # The BGR of two runs is on the host at once.
BYTES_PER_SAMPLE = 3  # With its coefficient.
JPEG, ARRAY = Decoder("nvjpeg"), Decoder("array")

Image = tuple[int, Source]  # With its index among the files.


class ImageJobs:
    """Files tend to be like their neighbours, so each job is sized by what the latest ones have met."""

    def __init__(self, placement: Placement, finisher: Finisher, budget_bytes: int) -> None:
        self._placement, self._finisher, self._budget_bytes = placement, finisher, budget_bytes
        self._job_bytes = min(budget_bytes // (3 * CARD_THREADS), MAX_JOB_BYTES)
        self._batch_bytes = max(self._job_bytes // BYTES_PER_SAMPLE, 1)
        if finisher.outputs.arrays:
            self._batch_bytes = min(self._batch_bytes, MAX_ARRAY_SAMPLES)
        self._host_bytes = min(budget_bytes // 96, HOST_RUN_BYTES)
        self._spare = None if finisher.outputs.arrays else SpareFrames()
        self._batch_files, self._opencv_share = float(MAX_IMAGES_PER_JOB), 0.0

    def jobs(self, images: Sequence[Image]) -> Iterator[Job]:
        cores, start, wanted = min(usable_cores(), MAX_OPENCV_THREADS), 0, self._finisher.outputs
        if len(images) > 1:
            (first,) = self._on_card(images[:1])
            self._opencv_share = float(isinstance(first, NotExact))
            if isinstance(first, Pictures) and wanted.cropping:
                wanted.cropping.of(first.format.shown_hw)  # Shows how many crops to expect.
        while start < len(images):
            letterbox_bytes = 3 * math.prod(wanted.fit.target_hw) * (wanted.cropping.most if wanted.cropping else 1)
            threads, nbytes = CARD_THREADS, self._job_bytes
            most = min(self._batch_files, self._batch_bytes / letterbox_bytes)
            if (share := self._opencv_share) > RARE_SHARE:
                # Some threads are always waiting for DALI or the card. The last jobs are short, so all end together.
                threads, nbytes = cores + cores // 4 + 1, min(nbytes, int(self._budget_bytes / 96 / share))
                most = min(most, OPENCV_IMAGES_PER_JOB / share, (len(images) - start) / threads / 2)
            own = images[start : start + max(int(min(most, MAX_IMAGES_PER_JOB, len(images) / threads)), 1)]
            yield Job(own[0][0], functools.partial(self.read, own), nbytes, 2 * nbytes, threads)
            start += len(own)

    def read(self, images: Sequence[Image]) -> Events:
        done = 0
        while done < len(images):
            refused: list[tuple[Image, NotExact]] = []
            for outcome in self._finished(images[done][0], self._on_card(images[done:])):
                if isinstance(outcome, NotExact):
                    refused.append((images[done], outcome))
                    done += 1
                else:
                    yield from self._with_opencv(refused)
                    refused, done = [], done + len(outcome.positions)
                    is_array = isinstance(_content(images[done - 1]), np.ndarray)
                    yield from (Routed(outcome.file, ARRAY if is_array else JPEG), outcome)
            yield from self._with_opencv(refused)

    def _on_card(self, images: Sequence[Image]) -> list[Pictures | NotExact]:
        """Deals with as many of them as make a batch."""
        are_arrays, alike = next(itertools.groupby(map(_content, images), lambda each: isinstance(each, np.ndarray)))
        outcomes = fallback.attempt(self._upload if are_arrays else self._decode, contents := list(alike))
        if isinstance(outcomes, NotExact):
            outcomes = [outcomes] * len(contents)
        refused = sum(isinstance(outcome, NotExact) for outcome in outcomes)
        self._opencv_share = (self._opencv_share + refused / sum(map(_files_in, outcomes))) / 2
        return outcomes

    def _upload(self, arrays: Sequence[np.ndarray]) -> list[Pictures | NotExact]:
        card, nbytes = self._placement.decoding_card(), 0
        runs: list[Pictures | NotExact] = []
        with card.working():
            for array in arrays:
                planes = card.upload(torch.from_numpy(array).view(1, -1))
                runs.append(Pictures(PixelFormat(Layout.BGR, array.shape[:2]), planes))
                if (nbytes := nbytes + array.nbytes) >= self._batch_bytes:
                    break
        self._batch_files = len(runs) * self._batch_bytes / nbytes
        return runs

    def _decode(self, files: Sequence[str | bytes]) -> list[Pictures | NotExact]:
        card = self._placement.decoding_card()
        with card.working():
            blocks = card.keep(PinnedBlocks)
            staged = jpeg_files.read(
                files, blocks.array, min(STAGING_BYTES, STAGING_BYTES_PER_FILE * len(files)), self._batch_bytes
            )
        # With a margin, since a job that overfills its batch ends with a tiny one.
        fullness = 1.1 * max(staged.totals.samples / self._batch_bytes, staged.totals.used_bytes / STAGING_BYTES)
        self._batch_files = staged.totals.files / fullness if fullness else MAX_IMAGES_PER_JOB
        return jpeg_decoder.decode(card, staged)

    def _finished(self, file: int, outcomes: Sequence[Pictures | NotExact]) -> list[Rendered | NotExact]:
        runs = []
        for outcome in outcomes:
            if isinstance(outcome, Pictures):
                runs.append(Decoded(file, outcome, (START,) * len(outcome)))
            file += _files_in(outcome)
        rendered = fallback.attempt(self._finisher.finish, runs)
        if isinstance(rendered, NotExact):
            return [rendered] * sum(map(_files_in, outcomes))
        in_order = iter(rendered)
        return [outcome if isinstance(outcome, NotExact) else next(in_order) for outcome in outcomes]

    def _with_opencv(self, refused: Sequence[tuple[Image, NotExact]]) -> Iterator[Event]:
        """Several pictures share a turn at DALI, which takes as long for one."""
        held: list[Event] = []
        try:
            for image, refusal in refused:
                events = read_image_file(*image, self._spare)
                held += fallback.announcement(image[0], refusal) + events if isinstance(events[-1], Decoded) else events
                if sum(event.pictures.nbytes for event in held if isinstance(event, Decoded)) > self._host_bytes:
                    yield from self._drained(held)
        except Exception:
            yield from self._drained(held)
            raise
        yield from self._drained(held)

    def _drained(self, held: list[Event]) -> list[Event]:
        events, held[:] = held.copy(), []
        rendered = iter(self._finisher.finish([event for event in events if isinstance(event, Decoded)]))
        return [next(rendered) if isinstance(event, Decoded) else event for event in events]


def _content(image: Image) -> str | bytes | np.ndarray:
    return image[1] if isinstance(image[1], str) else image[1].content


def _files_in(outcome: Pictures | NotExact) -> int:
    return 1 if isinstance(outcome, NotExact) else len(outcome)
