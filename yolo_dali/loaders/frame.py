"""The original picture, converted and copied only when it is asked for."""

import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike

from yolo_dali.device.card import Card
from yolo_dali.pipeline import finish
from yolo_dali.render.draw import draw
from yolo_dali.render.pictures import Pictures


class Frame:
    """An original picture that stays where it was decoded until you ask for it: uint8, BGR, (H, W, 3).

    `copy()` and `numpy.asarray` give an array, and `tensor()` a tensor on the device. Each call makes a fresh copy.
    A `Frame` holds the memory of the frames that were decoded with it, so to keep a picture for long, keep its copy.
    """

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, run: Pictures, card: Card | None, index: int = 0) -> None:
        self._run, self._card, self._index = run, card, index

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, the width and 3, which are known without a copy."""
        return (*self._run.format.shown_hw, 3)

    def tensor(self) -> torch.Tensor:
        """Returns a copy of the picture as a tensor on the loader's device, ready on the current stream."""
        if self._card is None or self._run.on_host:
            return torch.from_numpy(self._run.arrays[self._index]).to(
                self._card.device if self._card else "cpu", copy=True
            )
        self._card.lend(self._run.planes)
        return draw(self._card, self._run.planes[self._index], self._run.format)

    def copy(self) -> np.ndarray:
        """Returns a copy of the picture as a NumPy array."""
        if self._card is None or self._run.on_host:
            return self._run.arrays[self._index].copy()
        return finish.original(self._card, self._run, self._index)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a Frame becomes an array only by copying")
        return self.copy().astype(dtype or self.dtype, copy=False)

    def __copy__(self) -> Self:
        return self  # Nothing changes one.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the pixels themselves, so that the pickle loads without a GPU."""
        return Frame, (Pictures.from_bgr(self.copy()), None)

    def __repr__(self) -> str:
        return f"Frame(shape={self.shape})"


def pictures_of(frames: Sequence[Frame]) -> tuple[Card | None, list[Pictures]]:
    """Returns the GPU of some frames from one loader, and each frame as a run of its own."""
    return frames[0]._card, [frame._run.only(frame._index) for frame in frames]


class LazyOriginal:
    """Holds a `Frame` until its pixels are first needed, and from then on one array, which the caller may change."""

    def __init__(self, picture: Frame | np.ndarray) -> None:
        self.shape, self._picture, self._fetching = picture.shape, picture, threading.Lock()

    @property
    def unread(self) -> Frame | None:
        """The frame, or None once its array has been handed out."""
        return self._picture if isinstance(self._picture, Frame) else None

    def is_shown_by(self, picture: object) -> bool:
        return picture is self or picture is self._picture

    def fetch(self) -> np.ndarray:
        with self._fetching:
            if isinstance(self._picture, Frame):
                self._picture = self._picture.copy()
            return self._picture

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        array = self.fetch()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyOriginal, (self._picture,)
