"""Brings results to the host as arrays that the caller owns."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from yolo_dali.device.card import Card
from yolo_dali.device.pinned import PinnedBlocks
from yolo_dali.render.draw import DrawJob, launches
from yolo_dali.render.geometry import unchanged
from yolo_dali.render.pictures import Pictures, Pixels


class Download:
    """One thread at a time asks for arrays. They are complete after `wait`, and until then it holds their sources."""

    def __init__(self, card: Card) -> None:
        self._card, self._blocks = card, card.keep(PinnedBlocks)
        self._in_flight: list[object] = []
        with card.working():
            self._lane, self._scratch = card.lane(), card.empty(0)
        card.when_dropped(self, lambda lane, in_flight: lane.wait(), self._lane, self._in_flight)

    def make_room(self, pictures: Pictures) -> torch.Tensor:
        """A buffer for their BGR. A decoding thread asks first, since only there can a full card still fall back."""
        scratch, nbytes = self._scratch, len(pictures) * 3 * math.prod(pictures.format.shown_hw)
        if scratch.numel() < nbytes:
            with self._card.working():
                self._scratch = scratch = self._card.empty(nbytes)
        return scratch

    def images(self, runs: Sequence[torch.Tensor]) -> list[Pixels]:
        self._in_flight.append(runs)
        with self._card.working():
            self._blocks.reclaim()
            return [image for run in runs for image in self._copy(run.data_ptr(), len(run), run.shape[1:])]

    def originals(self, runs: Sequence[Pictures]) -> list[Pixels]:
        arrays = []
        with self._card.working():
            self._blocks.reclaim()
            for pictures in runs:  # The lane's order lets each run reuse the buffer.
                scratch, pixels, count = self.make_room(pictures), pictures.format, len(pictures)
                self._in_flight += [pictures, scratch]
                job = DrawJob(pictures.planes.data_ptr(), scratch.data_ptr(), pixels, unchanged(pixels.shown_hw), count)
                self._card.launch(launches([job]), self._lane.handle)
                arrays += self._copy(scratch.data_ptr(), count, (*pixels.shown_hw, 3))
        return arrays

    def wait(self) -> None:
        if self._in_flight:
            with self._card.working():
                self._lane.wait()
            self._in_flight.clear()

    def _copy(self, address: int, count: int, shape: Sequence[int]) -> list[Pixels]:
        nbytes, arrays = math.prod(shape), []
        for index in range(count):
            flat = self._blocks.array(nbytes)
            self._lane.copy(flat.ctypes.data, address + index * nbytes, nbytes)
            arrays.append(flat.reshape(shape))
        self._in_flight.append(arrays)
        return arrays
