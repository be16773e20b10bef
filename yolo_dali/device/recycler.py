"""Reuses the buffers of pictures that have been dropped.

torch caches memory too, but making or freeing a tensor hands the interpreter lock over. At
thousands of frames a second, those handovers are what limits the loader.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable

import torch

from yolo_dali.render.pictures import Picture, PixelFormat

MAX_IDLE_BUFFERS = 1024  # The pieces of a video tend to end together, and all their pictures come back at once.


class Recycler:
    def __init__(self, allocate: Callable[[int], torch.Tensor]) -> None:
        self._allocate = allocate
        self.clear()

    def picture(self, pixels: PixelFormat) -> Picture:
        """A picture whose buffer is yet to be written."""
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = None
        if buffer is None or buffer.numel() != pixels.nbytes:
            self._idle.clear()  # Those of an earlier size would otherwise be held beside the new ones.
            buffer = self._allocate(pixels.nbytes)
        return Picture(pixels, buffer, weakref.ref(self._idle))

    def clear(self) -> None:
        """Frees the idle buffers. Pictures that are still alive will free theirs."""
        self._idle: deque[torch.Tensor] = deque(maxlen=MAX_IDLE_BUFFERS)
