"""YOLOv5's `letterbox`, for arrays and for tensors."""

from collections.abc import Sequence
from typing import TypeVar

import cv2
import numpy as np
import torch

from yolo_dali.device.card import card_of
from yolo_dali.render.draw import draw, require_exact_resize
from yolo_dali.render.geometry import PAD_GREY, Fit, Geometry
from yolo_dali.render.pictures import Layout, PixelFormat
from yolo_dali.runtime import arguments
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.forks import once
from yolo_dali.runtime.logs import log

Picture = TypeVar("Picture", np.ndarray, torch.Tensor)
GREY = (PAD_GREY, PAD_GREY, PAD_GREY)
_warn_once = once(log.warning)


def letterbox(
    im: Picture,
    new_shape: int | Sequence[int] = (640, 640),
    color: Sequence[float] = GREY,
    auto: bool = True,
    scaleFill: bool = False,  # noqa: N803  YOLOv5's spelling.
    scaleup: bool = True,
    stride: int = 32,
) -> tuple[Picture, tuple[float, float], tuple[float, float]]:
    """Resizes and pads an HWC image, as YOLOv5's does. Returns it, the (x, y) scale, and half the (x, y) padding.

    `new_shape` is a number or (height, width). `auto` pads only to a multiple of `stride`. Without it, `scaleFill`
    stretches the image in place of padding it. `scaleup=False` never enlarges it. `color` is the padding's colour.
    A tensor comes back as a tensor on its device. One on a GPU must be uint8 with three channels.
    """
    target_hw = arguments.size_hw("new_shape", new_shape)
    fit = Fit(target_hw, arguments.whole("stride", stride), bool(auto), bool(scaleFill), bool(scaleup))
    if im.ndim not in (2, 3) or 0 in im.shape:
        raise ValueError(f"im must be a (height, width, channels) image, got shape {tuple(im.shape)}")
    geometry = fit.place((im.shape[0], im.shape[1]))
    pad_y, pad_x = (out - resized for out, resized in zip(geometry.output_hw, geometry.resized_hw, strict=True))
    if isinstance(im, torch.Tensor):
        return _letterbox_tensor(im, geometry, color), geometry.scale_xy, (pad_x / 2, pad_y / 2)
    return letterbox_on_host(im, geometry, color), geometry.scale_xy, (pad_x / 2, pad_y / 2)


def letterbox_on_host(image: np.ndarray, geometry: Geometry, color: Sequence[float] = GREY) -> np.ndarray:
    (height, width), top, left = geometry.resized_hw, geometry.top, geometry.left
    borders = top, geometry.output_hw[0] - height - top, left, geometry.output_hw[1] - width - left
    return cv2.copyMakeBorder(resized_on_host(image, geometry), *borders, cv2.BORDER_CONSTANT, value=color)


def resized_on_host(image: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Crops and resizes the image. If that changes nothing, the result is a view of the image."""
    (x, y), (height, width) = geometry.origin_xy, geometry.source_hw
    image = image[y : y + height, x : x + width]
    if geometry.resized_hw == geometry.source_hw:
        return np.ascontiguousarray(image)
    return cv2.resize(image, geometry.resized_hw[::-1], interpolation=cv2.INTER_LINEAR)


def _letterbox_tensor(image: torch.Tensor, geometry: Geometry, color: Sequence[float]) -> torch.Tensor:
    if card := card_of(image.device):
        if image.dtype != torch.uint8 or image.shape[2:] != (3,):
            raise ValueError(f"a GPU image must be uint8 (height, width, 3), got {image.dtype} {tuple(image.shape)}")
        try:
            require_exact_resize(card)
        except NotExact as refusal:
            _warn_once("letterbox runs on the CPU: %s", str(refusal))
        else:
            # OpenCV rounds, saturates and extends a colour; one padded pixel shows the result.
            fill = cv2.copyMakeBorder(np.zeros((1, 1, 3), np.uint8), 1, 0, 0, 0, cv2.BORDER_CONSTANT, value=color)
            boxed = image.new_tensor(fill[0, 0]).repeat(*geometry.output_hw, 1)
            resized = draw(card, image.contiguous(), PixelFormat(Layout.BGR, geometry.source_hw), geometry)
            boxed[geometry.top :, geometry.left :][: resized.shape[0], : resized.shape[1]] = resized
            return boxed
    return torch.from_numpy(letterbox_on_host(image.cpu().numpy(), geometry, color)).to(image.device)
