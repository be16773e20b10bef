"""Turns batches of pictures into what the caller asked for: arrays, or tensors and lazy frames."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from yolo_dali.device.card import Card
from yolo_dali.device.lane import Lane
from yolo_dali.pipeline.download import download
from yolo_dali.pipeline.region import Region, allocate
from yolo_dali.pipeline.stage import CardGraph, HostGraph
from yolo_dali.render.draw import DrawJob
from yolo_dali.render.geometry import Geometry, unchanged
from yolo_dali.render.pictures import Picture, Pixels

MAX_SPARE_BYTES = 32 * 2**20

# One small pipeline per card outlives its loader, so that a program that opens photo after photo stays fast.
# Its lane goes with it, because DALI may still refer to that.
_spares: dict[Card, tuple[CardGraph, Lane]] = {}
os.register_at_fork(after_in_child=_spares.clear)


class Renderer:
    """Serves one thread at a time. All that it returns is complete.

    A batch goes through the card's pipeline if any of its pictures is on the card.
    """

    def __init__(self, card: Card | None, batch_size: int) -> None:
        self._card, self._batch_size = card, batch_size
        self._host_graph: HostGraph | None = None
        self._card_graph: CardGraph | None = None
        self._lane: Lane | None = None

    def regions(self, pictures: Sequence[Picture], geometries: Sequence[Geometry]) -> list[Region]:
        """The letterboxes on the device."""
        if self._card is None:
            return [Region.whole(torch.from_numpy(image)) for image in self._on_host(pictures, geometries)]
        with self._working(self._card) as lane:
            if _any_on_card(pictures):
                return self._on_card(self._card, lane, pictures, geometries)
            return [
                Region.whole(self._card.upload(torch.from_numpy(image)))
                for image in self._on_host(pictures, geometries)
            ]

    def arrays(self, pictures: Sequence[Picture], geometries: Sequence[Geometry]) -> list[Pixels]:
        """The letterboxes on the host, one array each."""
        if self._card is None or not _any_on_card(pictures):
            return self._on_host(pictures, geometries)
        with self._working(self._card) as lane:
            images = self._on_card(self._card, lane, pictures, geometries)
            return download(self._card, lane, images)

    def originals(self, pictures: Sequence[Picture]) -> list[Pixels]:
        """The pictures as BGR arrays. One that is already on the host is not copied."""
        on_card = [picture for picture in pictures if not picture.on_host]
        arrays: Iterator[Pixels] = iter(())
        if self._card and on_card:
            with self._working(self._card) as lane:
                shapes = [(*picture.format.shown_hw, 3) for picture in on_card]
                outputs = allocate(self._card, shapes)
                jobs = [
                    DrawJob(p.planes.data_ptr(), output.address, p.format, unchanged(p.format.shown_hw))
                    for p, output in zip(on_card, outputs, strict=True)
                ]
                self._card.launch(jobs, lane.handle)
                arrays = iter(download(self._card, lane, outputs))
        return [p.data if isinstance(p.data, np.ndarray) else next(arrays) for p in pictures]

    def close(self) -> None:
        is_kept = self._keep_as_spare()
        self._host_graph = self._card_graph = None
        lane, self._lane = self._lane, None
        if self._card and lane and not is_kept:
            with self._card.working():
                lane.close()
        if self._card:
            self._card.recycler.clear()

    def _keep_as_spare(self) -> bool:
        if not (self._card and self._card_graph and self._lane) or self._card_graph.peak_bytes > MAX_SPARE_BYTES:
            return False
        self._card_graph.drop_canvas()
        spare = (self._card_graph, self._lane)
        return _spares.setdefault(self._card, spare) is spare

    def _on_host(self, pictures: Sequence[Picture], geometries: Sequence[Geometry]) -> list[Pixels]:
        # A DALI pipeline is unusable after an error, so it is put back only after a success.
        graph, self._host_graph = self._host_graph or HostGraph(self._batch_size), None
        images = graph.run(pictures, geometries)
        self._host_graph = graph
        return images

    def _on_card(
        self, card: Card, lane: Lane, pictures: Sequence[Picture], geometries: Sequence[Geometry]
    ) -> list[Region]:
        graph, self._card_graph = self._card_graph or CardGraph(card), None
        images = graph.run(pictures, geometries, lane.handle)
        self._card_graph = graph
        return images

    @contextlib.contextmanager
    def _working(self, card: Card) -> Iterator[Lane]:
        with card.working():
            if self._lane is None:
                self._card_graph, self._lane = _spares.pop(card, None) or (None, card.lane())
            try:
                yield self._lane
            finally:
                self._lane.wait()


def _any_on_card(pictures: Sequence[Picture]) -> bool:
    return not all(picture.on_host for picture in pictures)
