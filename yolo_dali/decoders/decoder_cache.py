"""Keeps a GPU's idle decoders. Each takes tens of milliseconds to start, so pieces and loaders reuse them."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from yolo_dali.decoders.nvdec_session import Nvdec, video_limits
from yolo_dali.device.card import Card
from yolo_dali.runtime.errors import CardFailure
from yolo_dali.video.packet import Packet


class DecoderCache:
    """Holds as many decoders as fill the engines, and closes the longest idle of the rest. Get it with `card.keep`."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._idle: list[Nvdec] = []
        self._line: deque[object] = deque()
        self._is_starting = False
        self._change = threading.Condition()

    @contextlib.contextmanager
    def borrow(self, entry: Packet, delay: int, first_place: int = 0) -> Iterator[Nvdec]:
        """Lends a decoder that is ready for this packet. Use it inside `card.working()`."""
        decoder = self._wait_for_idle(entry) or self._start(entry, delay)
        try:
            decoder.begin(entry.format, delay, first_place)
            yield decoder
        except CardFailure:
            decoder.close()
            raise
        except BaseException:
            self._put_back(decoder)
            raise
        self._put_back(decoder)

    def release(self) -> None:
        self._close_beyond(0)

    def _wait_for_idle(self, entry: Packet) -> Nvdec | None:
        """Returns an idle decoder that suits the packet, or None when it is the caller's turn to start a new one.

        The driver starts one at a time, and holds several that are asked for at once back until the last is done.
        """

        def suitable() -> list[Nvdec]:
            return [decoder for decoder in self._idle if decoder.suits(entry.format)]

        with self._change:
            self._line.append(ticket := object())
            self._change.wait_for(lambda: self._line[0] is ticket and (suitable() or not self._is_starting))
            self._line.popleft()
            self._change.notify_all()
            if found := suitable():
                self._idle.remove(found[-1])
                return found[-1]
            self._is_starting = True
            return None

    def _start(self, entry: Packet, delay: int) -> Nvdec:
        """Makes a decoder and feeds it one picture, since only that starts its hardware session."""
        try:
            decoder = Nvdec(self._card)
            decoder.begin(entry.format, delay)
            decoder.feed([Packet(entry.data, entry.role, entry.order)])
            return decoder
        finally:
            with self._change:
                self._is_starting = False
                self._change.notify_all()

    def _put_back(self, decoder: Nvdec) -> None:
        with self._change:
            self._idle.append(decoder)
            self._change.notify_all()
        self._close_beyond(video_limits(self._card, decoder.format.codec).decoders)

    def _close_beyond(self, most: int) -> None:
        with self._change:
            surplus = [self._idle.pop(0) for _ in range(len(self._idle) - most)]
        for decoder in surplus:
            decoder.close()
