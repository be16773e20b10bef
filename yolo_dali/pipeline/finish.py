"""Turns decoded runs into what the caller asked for, on the thread that decoded them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from yolo_dali.device.card import Card
from yolo_dali.events import Decoded, Rendered
from yolo_dali.pipeline.download import Download
from yolo_dali.pipeline.renderer import Renderer
from yolo_dali.render.geometry import Fit
from yolo_dali.render.pictures import PixelFormat


class Wants(NamedTuple):
    """What to make of each picture."""

    fit: Fit
    letterbox: bool = True
    originals: bool = True
    arrays: bool = False


class Finisher:
    def __init__(self, wants: Wants, card: Card | None) -> None:
        self.wants, self._renderer = wants, Renderer(card, uploads=not wants.arrays)
        self._download = Download(card) if card and wants.arrays else None

    def letterbox_bytes(self, pixels: PixelFormat) -> int:
        return 3 * math.prod(self.wants.fit.place(pixels.shown_hw).output_hw) * self.wants.letterbox

    def kept_bytes(self, pixels: PixelFormat) -> int:
        """What one frame takes while it waits."""
        return self.letterbox_bytes(pixels) + pixels.nbytes * self.wants.originals

    def finish(self, runs: Sequence[Decoded]) -> list[Rendered]:
        placed = [(run.pictures, self.wants.fit.place(run.pictures.format.shown_hw)) for run in runs]
        images: Sequence[torch.Tensor | None] = [None] * len(runs)
        if self.wants.letterbox:
            images = self._renderer.letterboxes(placed)
        for run in runs:
            if self._download and not run.pictures.on_host:
                self._download.make_room(run.pictures)
        return [
            Rendered(run.file, run.positions, geometry, image, pictures if self.wants.originals else None)
            for run, (pictures, geometry), image in zip(runs, placed, images, strict=True)
        ]

    def start_arrays(self, run: Rendered) -> None:
        """On the reader's thread, since pinned memory is too scarce for all that waits. See `wait_for_arrays`."""
        assert run.pictures
        images: Sequence[object] | None
        if self._download and not run.pictures.on_host:
            originals = self._download.originals([run.pictures])
            images = None if run.images is None else self._download.images([run.images])
        else:
            originals, images = list(run.pictures.arrays), None if run.images is None else list(run.images.numpy())
        run.arrays = list(zip(images or [None] * len(originals), originals, strict=True))
        run.images = run.pictures = None

    def wait_for_arrays(self) -> None:
        if self._download:
            self._download.wait()

    def close(self) -> None:
        self._download = None
        self._renderer.close()
