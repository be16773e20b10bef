"""The caller's crops, checked against each size of picture."""

from __future__ import annotations

import dataclasses
import itertools
import reprlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from yolo_dali.render.geometry import Fit, Geometry
from yolo_dali.runtime import arguments

MAX_CROPS = 256

Box = tuple[int, ...]
Crops = Iterable[Sequence[int]] | Callable[[tuple[int, int]], Iterable[Sequence[int]]]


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
