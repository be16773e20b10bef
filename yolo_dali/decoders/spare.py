"""Reuses the memory of frames that have been dropped. Faulting in fresh pages costs a tenth of a frame's time."""

import contextlib
import weakref
from collections import deque
from typing import Any

import numpy as np

MAX_SPARE_FRAMES = 96  # Three runs of 1080p.


class SpareFrames:
    """A pool that any thread may use. Its spare memory is freed with it, even if some frames live on."""

    def __init__(self) -> None:
        self._blocks: deque[np.ndarray] = deque(maxlen=MAX_SPARE_FRAMES)

    def retrieve(self, capture: Any) -> np.ndarray | None:
        is_retrieved, block = capture.retrieve(self._take())  # OpenCV replaces a block of another size.
        return self._lend(block) if is_retrieved else None

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        block = self._take()
        return self._lend(block if block is not None and block.shape == shape else np.empty(shape, np.uint8))

    def copy(self, image: np.ndarray) -> np.ndarray:
        """Moves an image that will wait into spare memory, so that the allocator can reuse the image's own at once."""
        block = self._take()
        if block is None or block.shape != image.shape:
            return self._lend(image)
        np.copyto(block, image)
        return self._lend(block)

    def _take(self) -> np.ndarray | None:
        with contextlib.suppress(IndexError):
            return self._blocks.pop()
        return None

    def _lend(self, block: np.ndarray) -> np.ndarray:
        flat = np.frombuffer(block.data, np.uint8)  # Every view of the frame holds this.
        weakref.finalize(flat, _put_back, weakref.ref(self._blocks), block).atexit = False
        return flat.reshape(block.shape)


def _put_back(blocks: weakref.ref[deque[np.ndarray]], block: np.ndarray) -> None:
    if (spare := blocks()) is not None:
        spare.append(block)
