"""Letterboxes one picture from each camera into a batch of one shape."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch

from yolo_dali.device.card import Card
from yolo_dali.pipeline.finish import Download, Downloadable
from yolo_dali.render.geometry import Fit, Geometry
from yolo_dali.render.pictures import Pictures
from yolo_dali.render.renderer import Placed, Renderer, shapes_of, stack


class Stacker:
    """Makes the cameras' batches, on one thread at a time. What it returns belongs to the caller."""

    def __init__(self, card: Card | None, fit: Fit) -> None:
        self._card, self._fit, self._batch_hw = card, fit, fit.target_hw
        self._renderer = Renderer(card)
        self._download: Download | None = None
        self._own_hw: dict[Hashable, tuple[int, int]] = {}
        # The card draws unchanged pictures again, which costs less than a tensor for each camera would.
        self._from_host: dict[tuple[Placed, bool], torch.Tensor] = {}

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
        """Places a picture in the batch's shape. One of another size is centred, as `scale_boxes` assumes."""
        geometry = self._fit.place(picture.format.shown_hw)
        if geometry.output_hw == self._batch_hw:
            return geometry
        return self._fit._replace(target_hw=self._batch_hw, auto=False).place(picture.format.shown_hw)

    def tensor(self, rows: list[Placed]) -> torch.Tensor:
        if self._card and _are_alike_on_card(rows):  # One tensor holds just this batch, so it needs no copy.
            (images,) = self._renderer.on_card([rows])
            self._card.lend(images)
            return images
        made = self._letterboxes(rows, uploads=True)
        return stack([made[row] for row in rows], self._card)

    def array(self, rows: list[Placed]) -> np.ndarray:
        if _are_alike_on_card(rows):
            return np.stack(list(self._downloaded(self._renderer.on_card([rows]))))
        made = self._letterboxes(rows, uploads=False)
        downloaded = self._downloaded([made[row] for row in rows if not row[0].on_host])
        return np.stack([made[row].numpy()[0] if row[0].on_host else next(downloaded) for row in rows])

    def originals(self, pictures: list[Pictures]) -> list[np.ndarray]:
        downloaded = self._downloaded([picture for picture in pictures if not picture.on_host])
        return [picture.arrays[0].copy() if picture.on_host else next(downloaded) for picture in pictures]

    def close(self) -> None:
        self._from_host, self._download = {}, None
        self._renderer.close()

    def _letterboxes(self, rows: list[Placed], uploads: bool) -> dict[Placed, torch.Tensor]:
        made = {row: self._from_host[row, uploads] for row in rows if (row, uploads) in self._from_host}
        made |= self._renderer.letterboxes([row for row in rows if row not in made], uploads)
        self._from_host = {(row, uploads): images for row, images in made.items() if row[0].on_host}
        return made

    def _downloaded(self, runs: Sequence[Downloadable]) -> Iterator[np.ndarray]:
        if not (self._card and runs):
            return iter(())
        self._download = self._download or Download(self._card)
        arrays = self._download.start(runs)
        self._download.wait()
        return iter(arrays)


def _are_alike_on_card(rows: list[Placed]) -> bool:
    return len(set(map(shapes_of, rows))) == 1 and not rows[0][0].on_host
