"""`Found`: one frame's detections, and the drawing of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from yolo_dali.loaders.frame import LazyOriginal


class Painter:
    """Draws boxes with the model's own `Annotator` and `colors`, so that the pixels are detect.py's."""

    def __init__(self, annotator: Any, colors: Callable[..., Any], names: Mapping[int, str]) -> None:
        self._annotator, self._colors, self._names = annotator, colors, names
        self._all_names = str(names)  # The font is picked by these.

    def draw(
        self, picture: np.ndarray, boxes: np.ndarray, line_thickness: int, hide_labels: bool, hide_conf: bool
    ) -> np.ndarray:
        """Returns the picture with its boxes. The given array may be drawn on."""
        pen = self._annotator(picture, line_width=line_thickness, example=self._all_names)
        for *corners, score, kind in boxes[::-1].tolist():
            caption = self._names[int(kind)] + ("" if hide_conf else f" {score:.2f}")
            pen.box_label(corners, None if hide_labels else caption, color=self._colors(int(kind), True))
        return pen.result()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, so that a pickled `Found` loads without the model's library."""
        return dict.get, ({}, None)


@dataclass(eq=False, slots=True)
class Found:
    """One frame's detections, from a `Detector`.

    Attributes:
        path: The file's path, or the camera's name.
        frame_number: The frame's number in its source, from 0.
        timestamp: Seconds into the video. For a camera it is the arrival, in seconds since 1970.
        boxes: float32 (N, 6), the best first. A row has x1, y1, x2, y2 on the original, the score and the class.
        size_hw: The original's height and width.
        fps: The source's frame rate, or 0 for a still image.
        names: Each class's name, by its number.
    """

    path: str
    frame_number: int
    timestamp: float
    boxes: np.ndarray
    size_hw: tuple[int, int]
    fps: float
    _picture: LazyOriginal | None = field(default=None, repr=False)
    names: Mapping[int, str] = field(default_factory=dict, repr=False)
    _painter: Painter | None = field(default=None, repr=False)

    @property
    def xyxy(self) -> np.ndarray:
        """The boxes' corners, as float32 (N, 4)."""
        return self.boxes[:, :4]

    @property
    def confidence(self) -> np.ndarray:
        """The boxes' scores, as float32 (N,)."""
        return self.boxes[:, 4]

    @property
    def class_id(self) -> np.ndarray:
        """The boxes' classes, as integers (N,)."""
        return self.boxes[:, 5].astype(int)

    @property
    def original(self) -> np.ndarray:
        """The BGR picture, which is fetched when it is first asked for."""
        if self._picture is None:
            raise RuntimeError("this original is gone; use it before you take the next result, or pass originals=True")
        return self._picture.fetch()

    def plot(self, line_thickness: int = 3, hide_labels: bool = False, hide_conf: bool = False) -> np.ndarray:
        """Returns a BGR copy of the original with the boxes drawn, as `yolo-dali detect` saves it with these flags."""
        if self._painter is None:
            raise RuntimeError("a Found that was pickled or copied cannot draw; call plot() before that")
        return self._painter.draw(self.original.copy(), self.boxes, line_thickness, hide_labels, hide_conf)
