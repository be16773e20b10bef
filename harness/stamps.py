"""Numbers that are written into a video's frames, so that a reader can tell which frame it has got."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

STAMP_BITS = 16


def stamped(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Writes each frame's number across its middle, in a way that survives encoding and letterboxing."""
    for number, frame in enumerate(frames):
        height, width = frame.shape[:2]
        bits = number >> (np.arange(width) * STAMP_BITS // width) & 1
        frame[height * 7 // 16 : height * 9 // 16] = 255 * bits[:, None]
        yield frame


def read_stamps(middle_rows: np.ndarray) -> list[int]:
    """Returns each stamped frame's number, given one channel of its middle row."""
    centres = (2 * np.arange(STAMP_BITS) + 1) * middle_rows.shape[1] // (2 * STAMP_BITS)
    return ((middle_rows[:, centres] > 127) @ (1 << np.arange(STAMP_BITS))).tolist()
