"""The jobs that read still images: JPEG on the card where that is exact, and the rest with OpenCV."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from yolo_dali.errors import NotExact
from yolo_dali.events import Decoded, Decoder, Event, Problem, Rendered, Routed
from yolo_dali.image import jpeg
from yolo_dali.image.jpeg_engine import JpegEngine
from yolo_dali.image.opencv import read_image_file
from yolo_dali.pipeline import fallback
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.ordered import Events, Job
from yolo_dali.render.placement import Placement
from yolo_dali.threads import usable_cores

MAX_OPENCV_THREADS = 32
JPEG_ENGINE_THREADS = 4  # Feeding the engine is Python's work, where more only get in each other's way.
IMAGES_PER_CARD_JOB, IMAGES_PER_OPENCV_JOB = 28, 4
MAX_BATCH_BYTES = 128 * 2**20
ON_THE_ENGINE = Decoder("nvjpeg")

Image = tuple[int, str]  # Its index among the files, and its path.


@dataclass
class ImageJobs:
    placement: Placement
    finisher: Finisher
    budget_bytes: int

    def jobs(self, images: Sequence[Image]) -> Iterator[Job]:
        cores, start = min(usable_cores(), MAX_OPENCV_THREADS), 0
        while start < len(images):
            first = fallback.attempt(self._examine, images[start][1])  # Its neighbours tend to be like it.
            if isinstance(first, NotExact):
                threads, most, nbytes = cores, IMAGES_PER_OPENCV_JOB, min(self._batch_bytes, self.budget_bytes // 64)
            else:
                threads, nbytes = JPEG_ENGINE_THREADS, self._batch_bytes
                most = min(max(nbytes // first.nbytes, 1), IMAGES_PER_CARD_JOB)
            share = images[start : start + min(most, -(-len(images) // threads))]
            yield Job(share[0][0], functools.partial(self._read, share, first), nbytes, 2 * nbytes, threads)
            start += len(share)

    @property
    def _batch_bytes(self) -> int:
        return min(self.budget_bytes // 16, MAX_BATCH_BYTES)

    def _examine(self, path: str) -> jpeg.Jpeg:
        card = self.placement.decoding_card()
        parsed = jpeg.read(path)
        card.keep(JpegEngine)
        return parsed

    def _read(self, images: Sequence[Image], first: jpeg.Jpeg | NotExact) -> Events:
        batch: list[tuple[Image, jpeg.Jpeg]] = []
        nbytes = 0
        for image in images:
            examined = first if image is images[0] else fallback.attempt(self._examine, image[1])
            if not isinstance(examined, NotExact):
                batch.append((image, examined))
                nbytes += examined.nbytes
            if batch and (isinstance(examined, NotExact) or nbytes >= self._batch_bytes or image is images[-1]):
                yield from self._read_batch(batch)
                batch, nbytes = [], 0
            if isinstance(examined, NotExact):
                yield from self._with_opencv(image, examined)

    def _read_batch(self, batch: Sequence[tuple[Image, jpeg.Jpeg]]) -> Iterator[Event]:
        for (image, _), outcome in zip(batch, fallback.attempt_each(self._on_card, batch), strict=True):
            if isinstance(outcome, NotExact):
                yield from self._with_opencv(image, outcome)
            else:
                yield from (Routed(outcome.file, ON_THE_ENGINE), outcome)

    def _on_card(self, batch: Sequence[tuple[Image, jpeg.Jpeg]]) -> list[Rendered]:
        pictures = self.placement.decoding_card().keep(JpegEngine).decode([file for _, file in batch])
        return self.finisher.finish([Decoded(image[0], each) for (image, _), each in zip(batch, pictures, strict=True)])

    def _with_opencv(self, image: Image, refusal: NotExact) -> Iterator[Event]:
        if isinstance(outcome := read_image_file(*image), Problem):
            yield outcome
        else:
            yield from fallback.announcement(image[0], refusal)
            yield from self.finisher.finish([outcome])
