"""Letterboxes one picture from each camera into a batch of one shape."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch

from yolo_dali.device.card import Card
from yolo_dali.loaders.frame import Frame
from yolo_dali.pipeline.download import Download, Run
from yolo_dali.pipeline.renderer import Renderer, draw_on_card, stack
from yolo_dali.render.geometry import Fit, Geometry
from yolo_dali.render.pictures import Pictures, Pixels


class Stacker:
    """For one thread at a time. What it returns belongs to the caller."""

    def __init__(self, card: Card | None, fit: Fit) -> None:
        self._card, self._fit, self._batch_hw = card, fit, fit.target_hw
        self._renderer = Renderer(card, uploads=False)
        self._download: Download | None = None
        self._own_hw: dict[Hashable, tuple[int, int]] = {}
        # The card draws unchanged pictures again, which costs less than a tensor for each camera would.
        self._from_host: dict[tuple[Pictures, tuple[int, int], bool], torch.Tensor] = {}

    def shape_for(self, cameras: dict[Hashable, Pictures]) -> bool:
        """Takes the shape that YOLOv5 gives these cameras' first pictures. Returns whether they agree on one."""
        self._own_hw = {
            camera: self._own_hw.get(camera) or self._fit.place(picture.format.shown_hw).output_hw
            for camera, picture in cameras.items()
        }
        shapes = set(self._own_hw.values())
        agree = len(shapes) == 1
        self._batch_hw = shapes.pop() if agree else self._fit.target_hw
        return agree

    def geometry(self, picture: Pictures) -> Geometry:
        """A camera that returns at another size is centred in the batch's shape, as `scale_boxes` assumes."""
        geometry = self._fit.place(picture.format.shown_hw)
        if geometry.output_hw == self._batch_hw:
            return geometry
        return self._fit._replace(target_hw=self._batch_hw, auto=False).place(picture.format.shown_hw)

    def tensor(self, pictures: list[Pictures]) -> torch.Tensor:
        from_host, drawn = self._made_on_host(pictures, uploads=True), self._drawn(pictures)
        if not from_host:
            return stack(drawn, self._card)
        rows = (row for images in drawn for row in images.split(1))
        return stack([from_host[p] if p.on_host else next(rows) for p in pictures], self._card)

    def array(self, pictures: list[Pictures]) -> Pixels:
        from_host = self._made_on_host(pictures, uploads=False)
        downloaded = self._downloaded(self._drawn(pictures))
        return np.stack([from_host[p].numpy()[0] if p.on_host else next(downloaded) for p in pictures])

    def frames(self, pictures: list[Pictures]) -> list[Frame]:
        return [Frame(picture, self._card) for picture in pictures]

    def originals(self, pictures: list[Pictures]) -> list[Pixels]:
        downloaded = self._downloaded([picture for picture in pictures if not picture.on_host])
        return [picture.arrays[0].copy() if picture.on_host else next(downloaded) for picture in pictures]

    def close(self) -> None:
        self._from_host, self._download = {}, None
        self._renderer.close()

    def _drawn(self, pictures: list[Pictures]) -> list[torch.Tensor]:
        on_card = [(picture, self.geometry(picture)) for picture in pictures if not picture.on_host]
        return [draw_on_card(self._card, on_card)] if self._card and on_card else []

    def _made_on_host(self, pictures: list[Pictures], uploads: bool) -> dict[Pictures, torch.Tensor]:
        keys, kept = [(picture, self._batch_hw, uploads) for picture in pictures if picture.on_host], self._from_host
        self._from_host = {key: kept[key] if key in kept else self._letterbox(key[0], uploads) for key in keys}
        return {key[0]: image for key, image in self._from_host.items()}

    def _letterbox(self, picture: Pictures, uploads: bool) -> torch.Tensor:
        (image,) = self._renderer.letterboxes([(picture, self.geometry(picture))])
        if not (self._card and uploads):
            return image
        with self._card.working():
            return self._card.upload(image)

    def _downloaded(self, runs: Sequence[Run]) -> Iterator[Pixels]:
        if not (self._card and runs):
            return iter(())
        self._download = self._download or Download(self._card)
        arrays = self._download.start(runs)
        self._download.wait()
        return iter(arrays)
