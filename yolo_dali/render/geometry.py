"""Where a picture, or each crop of it, lands in its letterbox. It is pure arithmetic, which every path shares."""

import dataclasses
import functools
import itertools
import math
import reprlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from yolo_dali.runtime import arguments

PAD_GREY = 114
MAX_CROPS = 256

Box = tuple[int, ...]
Crops = Iterable[Sequence[int]] | Callable[[tuple[int, int]], Iterable[Sequence[int]]]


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


class Cropping:
    """Places the caller's crops, for any thread. The caller's function is asked once for each size."""

    def __init__(self, crops: Crops, fit: Fit) -> None:
        fixed = [] if callable(crops) else _checked(crops)
        self._choose: Callable[[tuple[int, int]], Any] = crops if callable(crops) else lambda _: fixed
        self._fit, self._most = fit, len(fixed)
        self._outcomes: dict[tuple[int, int], list[Geometry] | BaseException] = {}
        self._choosing = threading.Lock()

    @property
    def most(self) -> int:
        """How many crops to make room for."""
        return self._most or MAX_CROPS

    def of(self, size_hw: tuple[int, int]) -> list[Geometry]:
        """Returns the crops for this size, or an empty list if they are bad. `require` then raises the reason."""
        outcome = self._outcome(size_hw)
        return outcome if isinstance(outcome, list) else []

    def require(self, size_hw: tuple[int, int], name: str) -> None:
        if isinstance(outcome := self._outcome(size_hw), BaseException):
            outcome.add_note(f"The picture is {name}")
            raise outcome

    def _outcome(self, size_hw: tuple[int, int]) -> list[Geometry] | BaseException:
        with self._choosing:
            if size_hw not in self._outcomes:
                try:
                    boxes = _checked(self._choose(size_hw))
                    self._outcomes[size_hw] = [self._placed(box, size_hw, len(boxes)) for box in boxes]
                    self._most = max(self._most, len(boxes))
                except BaseException as error:
                    self._outcomes[size_hw] = error
            return self._outcomes[size_hw]

    def _placed(self, box: Box, size_hw: tuple[int, int], count: int) -> Geometry:
        (x1, y1, x2, y2), (height, width) = box, size_hw
        if x1 < 0 or y1 < 0 or x2 > width or y2 > height:
            raise ValueError(f"the crop {box} reaches outside a picture that is {width} wide and {height} high")
        return dataclasses.replace(
            self._fit.place((y2 - y1, x2 - x1)), origin_xy=(x1, y1), whole_hw=size_hw, crop_count=count
        )


def _checked(crops: Any) -> list[Box]:
    try:
        boxes = [(x1, y1, x2, y2) for x1, y1, x2, y2 in itertools.islice(crops, MAX_CROPS + 1)]
    except (TypeError, ValueError):
        raise ValueError(f"crops must be a list of (x1, y1, x2, y2), got {reprlib.repr(crops)}") from None
    if not 1 <= len(boxes) <= MAX_CROPS:
        raise ValueError(f"a picture takes from 1 to {MAX_CROPS} crops, got {'more' if boxes else 'none'}")
    return list(map(_box, boxes))


def _box(given: Sequence[Any]) -> Box:
    try:
        x1, y1, x2, y2 = box = tuple(arguments.whole("", side, -(2**31)) for side in given)
    except ValueError:
        raise ValueError(f"a crop is (x1, y1, x2, y2) in whole pixels, got {given!r}") from None
    if x2 <= x1 or y2 <= y1:
        raise ValueError(f"the crop {box} is empty: it is (x1, y1, x2, y2), with x1 < x2 and y1 < y2")
    return box
