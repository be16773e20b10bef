"""Where a picture lands in its letterbox. Pure arithmetic, shared by every path."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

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
        return int(leading_pad(self.output_hw[0], self.resized_hw[0]))

    @functools.cached_property
    def left(self) -> int:
        """Columns of padding left of the picture."""
        return int(leading_pad(self.output_hw[1], self.resized_hw[1]))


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
        scale, resized_hw, output_hw = self.solve(source_hw, min, max, round)
        return Geometry(source_hw, resized_hw, output_hw, (scale, scale))

    def solve(self, source_hw: Any, smaller: Any, larger: Any, nearest: Any) -> tuple[Any, Any, Any]:
        """Returns the scale, the resized size and the padded size.

        It works on Python numbers and on DALI graph nodes alike, given their minimum, maximum
        and round-half-to-even. That is also why it avoids `%`, which DALI lacks.
        """
        scale = smaller(self.target_hw[0] / source_hw[0], self.target_hw[1] / source_hw[1])
        if not self.upscale:
            scale = smaller(scale, 1.0)
        resized_hw = tuple(larger(nearest(side * scale), 1) for side in source_hw)
        if not self.auto:
            return scale, resized_hw, self.target_hw
        output_hw = tuple(
            target - (target - side) // self.stride * self.stride
            for target, side in zip(self.target_hw, resized_hw, strict=True)
        )
        return scale, resized_hw, output_hw


def leading_pad(padded: Any, resized: Any) -> Any:
    """The odd pixel goes to the bottom or the right."""
    return (padded - resized) // 2


def unchanged(source_hw: tuple[int, int]) -> Geometry:
    return Geometry(source_hw, source_hw, source_hw, (1.0, 1.0))
