"""Runs the kernel on one picture at once, on torch's current stream."""

from __future__ import annotations

import cv2
import numpy as np
import torch

from yolo_dali.geometry import PAD_GREY, Fit, Geometry, unchanged
from yolo_dali.gpu.card import Card
from yolo_dali.gpu.kernel import Job
from yolo_dali.picture import Layout, PixelFormat, Pixels
from yolo_dali.threads import once

RESIZE_MISMATCH = "this OpenCV build resizes with arithmetic that the GPU kernel does not reproduce"


def draw(
    card: Card,
    source: torch.Tensor,
    pixels: PixelFormat,
    geometry: Geometry | None = None,
    fill: tuple[int, ...] = (PAD_GREY,) * 3,
) -> torch.Tensor:
    """Returns an (H, W, 3) tensor: the picture as OpenCV shows it, or its letterbox."""
    geometry = geometry or unchanged(pixels.shown_hw)
    output = source.new_empty((*geometry.output_hw, 3))
    card.launch([Job(source.data_ptr(), output.data_ptr(), pixels, geometry, fill=fill)])
    return output


def draws_the_same(
    card: Card, source: torch.Tensor, pixels: PixelFormat, expected: Pixels, geometry: Geometry | None = None
) -> bool:
    return np.array_equal(draw(card, source, pixels, geometry).cpu().numpy(), expected)


@once
def resize_matches_opencv(card: Card) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (173, 211, 3), dtype=np.uint8)
    pixels = PixelFormat(Layout.BGR, (173, 211))
    with card.working():
        source = card.upload(torch.from_numpy(noise))
        return all(
            draws_the_same(
                card,
                source,
                pixels,
                cv2.resize(noise, size_hw[::-1], interpolation=cv2.INTER_LINEAR),
                Fit(size_hw, auto=False, stretch=True).place(pixels.shown_hw),
            )
            for size_hw in ((61, 97), (160, 192), (333, 402))
        )
