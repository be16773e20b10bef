"""`LoadScreenshots`: a monitor, or part of one, without end."""

from typing import Any, Self

import numpy as np

from yolo_dali.loaders import base
from yolo_dali.loaders.base import Device, Loader, Output, Size, Transforms
from yolo_dali.loaders.frame import Frame
from yolo_dali.render.pictures import Pictures
from yolo_dali.render.renderer import Renderer, stack


class LoadScreenshots(Loader):
    """Iterates without end over screenshots, as YOLOv5's `LoadScreenshots` does. It needs the `screen` extra.

    Each item is `(str(n), im, im0, None, s)`: `im` is the letterbox, RGB (3, H, W), and `im0` the original, BGR.

    Args:
        source: `screen [n] [left top width height]`, where n is the screen's number.
        img_size: The size of the letterbox: a number or [height, width].
        stride: The model's stride.
        auto: Pads only up to a multiple of `stride`, and not up to `img_size`.
        transforms: A function of the BGR array, whose result replaces `im`.
        device: Where tensors go, spelt as for `LoadImages`. The CPU does the resizing.
        output: "numpy" gives arrays. "torch" gives `im` as a tensor on the device, and `im0` as a `Frame`.
    """

    mode = "stream"

    def __init__(
        self,
        source: str,
        img_size: Size = 640,
        stride: int = 32,
        auto: bool = True,
        transforms: Transforms = None,
        *,
        device: Device = None,
        output: Output = "numpy",
    ) -> None:
        super().__init__(img_size, stride, auto, transforms, device, output)
        self.screen, region = _parse(source)
        try:
            import mss
        except ImportError:
            raise ImportError("screenshots need mss; install yolo_dali with its `screen` extra") from None
        self.sct = mss.mss()
        if not 0 <= self.screen < (count := len(self.sct.monitors)):
            self.sct.close()
            raise ValueError(f"the screen number must be from 0 to {count - 1}, got {self.screen}")
        monitor = self.sct.monitors[self.screen]
        left, top, width, height = region or (0, 0, 0, 0)
        self.left, self.top = monitor["left"] + left, monitor["top"] + top
        self.width, self.height = width or monitor["width"], height or monitor["height"]
        self.monitor = {"left": self.left, "top": self.top, "width": self.width, "height": self.height}
        self.frame = 0
        self._renderer = Renderer(self._card)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any, Any, None, str]:
        self._origin.refuse_if_inherited()
        bgr = np.array(self.sct.grab(self.monitor))[..., :3].copy()
        picture = Pictures.from_bgr(bgr)
        if self.transforms:
            image = self.transforms(bgr)
        else:
            placed = picture, self._fit.place(picture.format.shown_hw)
            images = self._renderer.letterboxes([placed], uploads=not self._as_arrays)[placed]
            image = images[0].numpy() if self._as_arrays else stack([images], self._card)[0]
        self.frame += 1
        base.watch_item(self, [], 0)
        label = f"screen {self.screen} (LTWH): {self.left},{self.top},{self.width},{self.height}: "
        return str(self.screen), image, bgr if self._as_arrays else Frame(picture, self._card), None, label

    def close(self) -> None:
        """Releases the display."""
        self._renderer.close()
        self.sct.close()


def _parse(source: str) -> tuple[int, list[int]]:
    try:
        numbers = [int(word) for word in source.split()[1:]]
        if len(numbers) in (0, 1, 4, 5):
            return (numbers[0], numbers[1:]) if len(numbers) % 4 else (0, numbers)
    except ValueError:
        pass
    raise ValueError(f"source must be 'screen [n] [left top width height]', got {source!r}")
