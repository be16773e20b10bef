"""Which frames of a video are wanted."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

Picker = Callable[[int, float], bool]


class Sampling(NamedTuple):
    stride: int = 1
    phase: int = 0
    interval_seconds: float | None = None

    def picker(self) -> Picker:
        """Returns a test to be called with every frame's number and time, in display order."""
        last_slot = None

        def wants(number: int, seconds: float) -> bool:
            nonlocal last_slot
            if self.interval_seconds is None:
                due = number % self.stride == self.phase
            else:
                # The microsecond keeps a frame that lies on a boundary from rounding below it.
                slot = math.floor((seconds + 1e-6) / self.interval_seconds)
                due, last_slot = slot != last_slot, slot
            return due

        return wants
