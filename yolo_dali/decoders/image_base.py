"""The one shape of a decoder of still images. It starts no thread, and any thread may call it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from yolo_dali.decoders.events import DecoderName
from yolo_dali.render.pictures import Pictures
from yolo_dali.runtime.errors import NotExact
from yolo_dali.sources.memory import Source

Outcome = Pictures | NotExact  # A run of neighbours that are alike, or the refusal of one image.


class ImageDecoder(Protocol):
    name: DecoderName

    def decode(self, sources: Sequence[Source]) -> list[Outcome]:
        """In order, for the first and as many others as make a batch. Raising `NotExact` refuses them all."""


class CardImageDecoder(ImageDecoder, Protocol):
    batch_files: float  # How many would make a batch, if they were like the latest.

    def peek(self, source: Source) -> tuple[int, int]:
        """The size as shown, without decoding. Raises `NotExact` for an image that it can already refuse."""


def files_in(outcome: Outcome) -> int:
    return 1 if isinstance(outcome, NotExact) else len(outcome)
