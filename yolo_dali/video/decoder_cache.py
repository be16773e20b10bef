"""Reuses video decoders, which take tens of milliseconds to start and to close."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from yolo_dali.device.card import CARD_FAILURES, Card
from yolo_dali.device.engines import VideoDecoder
from yolo_dali.render.pictures import PixelFormat
from yolo_dali.video.demux import video_limits

RUNS_PER_FURTHER_DECODER = 4

# One decoder per card outlives its loader, so that a program that opens clip after clip stays fast.
_spares: dict[Card, VideoDecoder] = {}


class DecoderPool:
    def __init__(self, card: Card) -> None:
        self.card = card
        self._idle: list[VideoDecoder] = []
        self._runs = 0
        self._lock = threading.Lock()

    def concurrency(self, codec: str) -> int:
        """Only a long job repays starting all the decoders that the card can use."""
        limits = video_limits(self.card, codec)
        return min(limits.engines + 1 + self._runs // RUNS_PER_FURTHER_DECODER, limits.decoders)

    @contextlib.contextmanager
    def borrow(self, codec: str, pixels: PixelFormat) -> Iterator[VideoDecoder]:
        """Lends a decoder that has begun a run."""
        with self.card.working():
            with self._lock:
                self._runs += 1
                self._idle.sort(key=lambda idle: idle.setup == (codec, pixels.stored_hw))
                decoder = self._idle.pop() if self._idle else _spares.pop(self.card, None)
            decoder = decoder or self.card.video_decoder()
            try:
                decoder.begin(codec, pixels)
                yield decoder
            except CARD_FAILURES:
                decoder.close()
                decoder = None
                raise
            finally:
                if decoder:
                    decoder.end()
                    with self._lock:
                        self._idle.append(decoder)

    def close(self) -> None:
        with self.card.working():
            while self._idle:
                decoder = self._idle.pop()
                if _spares.setdefault(self.card, decoder) is not decoder:
                    decoder.close()
