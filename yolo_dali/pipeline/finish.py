"""Turns decoded runs into what the caller asked for, on the thread that decoded them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from yolo_dali.decoders.events import Decoded, Rendered
from yolo_dali.device.card import Card
from yolo_dali.pipeline.to_host import Download
from yolo_dali.render.geometry import Cropping, Fit, Geometry
from yolo_dali.render.pictures import Pictures, PixelFormat
from yolo_dali.render.placement import upload
from yolo_dali.render.renderer import Placed, Renderer
from yolo_dali.runtime.errors import NotExact


class Outputs(NamedTuple):
    """What to make of each picture."""

    fit: Fit
    letterbox: bool = True
    originals: bool = True
    arrays: bool = False
    cropping: Cropping | None = None
    in_order: bool = True  # Otherwise, a still image may come early, in a run of its like.


class Finisher:
    def __init__(self, outputs: Outputs, card: Card | None) -> None:
        self.outputs, self.renderer = outputs, Renderer(card)
        self._download = Download(card) if card and outputs.arrays else None
        # The host's pictures go to this GPU. Arrays, and the input of `transforms`, would only have to come back.
        self.upload_card = card if outputs.letterbox and not outputs.arrays else None

    def letterbox_bytes(self, pixels: PixelFormat) -> int:
        return 3 * sum(math.prod(each.output_hw) for each in self._geometries(pixels)) * self.outputs.letterbox

    def kept_bytes(self, pixels: PixelFormat) -> int:
        """Returns the memory that one frame takes while it waits for the caller."""
        return self.letterbox_bytes(pixels) + pixels.nbytes * self.outputs.originals

    def finish(self, runs: Sequence[Decoded]) -> list[Rendered]:
        """Makes the runs' letterboxes. Pictures on the host go to the GPU for that, unless the GPU refuses."""
        if self.upload_card and any(run.pictures.on_host for run in runs):
            with contextlib.suppress(NotExact):
                moved = upload(self.upload_card, [run.pictures for run in runs])
                return self._finish([replace(run, pictures=own) for run, own in zip(runs, moved, strict=True)])
        return self._finish(runs)

    def in_parts(self, run: Decoded, most_bytes: int) -> Iterator[Rendered]:
        """Finishes a video's run a few frames at a time, where its letterboxes are too large to make at once."""
        step = max(most_bytes // max(self.letterbox_bytes(run.pictures.format), 1), 1)
        for start in range(0, len(run.positions), step):
            part = slice(start, start + step)
            pictures = Pictures(run.pictures.format, run.pictures.data[part])
            yield self.finish([Decoded(run.file, pictures, run.positions[part])])[0]

    def start_arrays(self, run: Rendered) -> None:
        """Starts the download, if arrays are wanted. The caller's thread does it, so that waiting runs take none."""
        if not (self.outputs.arrays and run.pictures):
            return
        images: Sequence[object] | None
        if self._download and not run.pictures.on_host:
            arrays = self._download.start([run.pictures] if run.images is None else [run.pictures, run.images])
            originals, images = arrays[: len(run.pictures)], arrays[len(run.pictures) :]
        else:
            originals, images = list(run.pictures.arrays), None if run.images is None else list(run.images.numpy())
        run.arrays = list(zip(images or [None] * len(originals), originals, strict=True))
        run.pictures = None  # The letterboxes stay, for a model that runs ahead.

    def wait_for_arrays(self) -> None:
        if self._download:
            self._download.wait()

    def close(self) -> None:
        if self._download:
            self._download.close()
        self._download = None
        self.renderer.close()

    def _finish(self, runs: Sequence[Decoded]) -> list[Rendered]:
        placed = [(run.pictures, geometry) for run in runs for geometry in self._geometries(run.pictures.format)]
        images = self.renderer.letterboxes(placed, uploads=not self.outputs.arrays) if self.outputs.letterbox else {}
        for run in runs:
            if self._download and not run.pictures.on_host:
                self._download.make_room(run.pictures)
        return [self._rendered(run, images) for run in runs]

    def _geometries(self, pixels: PixelFormat) -> list[Geometry]:
        cropping = self.outputs.cropping
        return cropping.of(pixels.shown_hw) if cropping else [self.outputs.fit.place(pixels.shown_hw)]

    def _rendered(self, run: Decoded, images: dict[Placed, torch.Tensor]) -> Rendered:
        pixels, kept = run.pictures.format, run.pictures if self.outputs.originals else None
        each = [
            Rendered(run.file, run.positions, geometry, images.get((run.pictures, geometry)), kept, files=run.files)
            for geometry in self._geometries(pixels)
        ]
        if self.outputs.cropping:
            whole = self.outputs.fit.place(pixels.shown_hw)
            return Rendered(run.file, run.positions, whole, None, kept, crops=each, files=run.files)
        return each[0]
