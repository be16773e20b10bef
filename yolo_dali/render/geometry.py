"""Where a picture lands in its letterbox. Pure arithmetic, shared by every path."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

PAD_GREY = 114


@dataclass(frozen=True)
class Geometry:
    """How one picture was scaled and padded. Sizes are (height, width). A crop is its own source."""

    source_hw: tuple[int, int]
    resized_hw: tuple[int, int]
    output_hw: tuple[int, int]
    scale_xy: tuple[float, float]
    origin_xy: tuple[int, int] = (0, 0)  # Where a crop begins in the whole picture.
    whole_hw: tuple[int, int] | None = None  # For a crop, the size of that picture, and how many crops it has.
    crop_count: int = 1

    @functools.cached_property
    def top(self) -> int:
        """Rows of padding above the picture."""
        return (self.output_hw[0] - self.resized_hw[0]) // 2

    @functools.cached_property
    def left(self) -> int:
        """Columns of padding left of the picture."""
        return (self.output_hw[1] - self.resized_hw[1]) // 2


class Fit(NamedTuple):
    """The caller's letterbox settings."""

    target_hw: tuple[int, int]
    stride: int = 32
    auto: bool = True
    stretch: bool = False
    upscale: bool = True

    @functools.lru_cache(maxsize=4096)  # noqa: B019  A `Fit` is a few numbers.
    def place(self, source_hw: tuple[int, int]) -> Geometry:
        if self.stretch and not self.auto:
            scale_y, scale_x = (t / s for t, s in zip(self.target_hw, source_hw, strict=True))
            return Geometry(source_hw, self.target_hw, self.target_hw, (scale_x, scale_y))
        (height, width), (target_height, target_width) = source_hw, self.target_hw
        scale = min(target_height / height, target_width / width, math.inf if self.upscale else 1.0)
        height, width = max(round(height * scale), 1), max(round(width * scale), 1)
        tight_hw = height + (target_height - height) % self.stride, width + (target_width - width) % self.stride
        return Geometry(source_hw, (height, width), tight_hw if self.auto else self.target_hw, (scale, scale))


def unchanged(source_hw: tuple[int, int]) -> Geometry:
    return Geometry(source_hw, source_hw, source_hw, (1.0, 1.0))
