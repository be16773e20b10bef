"""The original picture, converted and copied only when it is asked for."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import DTypeLike

from yolo_dali.device.card import Card
from yolo_dali.render.draw import draw
from yolo_dali.render.pictures import Picture, Pixels


class Frame:
    """Stands in for `im0`: uint8, BGR, (H, W, 3). Every request returns a fresh copy."""

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, picture: Picture, card: Card | None) -> None:
        self._picture, self._card = picture, card

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self._picture.format.shown_hw, 3)

    def tensor(self) -> torch.Tensor:
        """The picture on the loader's device, ready on the current stream."""
        planes = self._picture.planes
        if self._card is None or self._picture.on_host:
            return planes.to(self._card.device if self._card else "cpu", copy=True)
        self._picture.recycle_into = None  # Only torch knows when the caller's stream is done with it.
        self._card.lend(planes)
        return draw(self._card, planes, self._picture.format)

    def copy(self) -> Pixels:
        """The picture as a NumPy array."""
        data = self._picture.data
        return data.copy() if isinstance(data, np.ndarray) else self.tensor().cpu().numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Pixels:
        if copy is False:
            raise ValueError("a Frame becomes an array only by copying")
        return self.copy().astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"Frame(shape={self.shape})"
