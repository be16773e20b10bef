"""The decoders that leave still images on the GPU: one for JPEG, and one for the caller's arrays.

`decode` takes as many of its sources as make a batch, and `batch_files` says how many would, if they were like the
latest. `peek` gives an image's size without decoding it, or refuses it early.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from yolo_dali.decoders import jpeg_decoder
from yolo_dali.decoders.events import DecoderName, Outcome
from yolo_dali.device.card import Card
from yolo_dali.device.pinned import PinnedBlocks
from yolo_dali.render.pictures import Pictures
from yolo_dali.render.placement import Placement
from yolo_dali.render.upload import upload
from yolo_dali.runtime.errors import NotExact
from yolo_dali.sources.memory import Source

STAGING_BYTES, STAGING_BYTES_PER_FILE = 64 * 2**20, 4 * 2**20


class JpegImages:
    name: DecoderName = "nvjpeg"

    def __init__(self, placement: Placement, batch_samples: int) -> None:
        self._placement, self._batch_samples, self.batch_files = placement, batch_samples, math.inf

    def peek(self, source: Source) -> tuple[int, int]:
        card = self._placement.decoding_card()
        ((pixels, reason),) = self._staged(card, [source]).files
        if reason or not pixels:
            raise NotExact(reason)
        jpeg_decoder.require_exact_jpeg(card)
        return pixels.shown_hw

    def decode(self, sources: Sequence[Source]) -> list[Outcome]:
        card = self._placement.decoding_card()
        if (staged := self._staged(card, sources)).totals.plans:
            jpeg_decoder.require_exact_jpeg(card)
        return jpeg_decoder.decode(card, staged)

    def _staged(self, card: Card, sources: Sequence[Source]) -> jpeg_decoder.Staged:
        capacity = min(STAGING_BYTES, STAGING_BYTES_PER_FILE * len(sources))
        with card.working():
            allocate = card.keep(PinnedBlocks).array
            staged = jpeg_decoder.read(list(map(_content, sources)), allocate, capacity, self._batch_samples)
        # The estimate has a margin, since a job that overfills its batch ends with a tiny one.
        fullness = 1.1 * max(staged.totals.samples / self._batch_samples, staged.totals.used_bytes / STAGING_BYTES)
        self.batch_files = staged.totals.files / fullness if fullness else math.inf
        return staged


class ArrayImages:
    name: DecoderName = "array"

    def __init__(self, placement: Placement, batch_samples: int) -> None:
        self._placement, self._batch_samples, self.batch_files = placement, batch_samples, math.inf

    def peek(self, source: Source) -> tuple[int, int]:
        self._placement.decoding_card()
        (array,) = self._batch([source])
        return array.shape[0], array.shape[1]

    def decode(self, sources: Sequence[Source]) -> list[Outcome]:
        card = self._placement.decoding_card()
        alike = itertools.groupby(self._batch(sources), np.shape)
        return [*upload(card, [Pictures.from_bgr(*arrays) for _, arrays in alike])]

    def _batch(self, sources: Sequence[Source]) -> list[np.ndarray]:
        arrays, nbytes = [], 0
        for array in map(_content, sources):
            arrays.append(array)
            if (nbytes := nbytes + array.nbytes) >= self._batch_samples:
                break
        self.batch_files = len(arrays) * self._batch_samples / nbytes
        return arrays


def is_array(source: Source) -> bool:
    return not isinstance(source, str) and isinstance(source.content, np.ndarray)


def _content(source: Source) -> Any:
    return source if isinstance(source, str) else source.content
