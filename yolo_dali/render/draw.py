"""Runs render.cu, which converts, turns and resizes pictures on the GPU."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch

from yolo_dali.device import kernel
from yolo_dali.device.card import Card
from yolo_dali.render.geometry import Fit, Geometry, unchanged
from yolo_dali.render.pictures import Layout, PixelFormat
from yolo_dali.runtime.errors import NotExact

RESIZE_MISMATCH = "this OpenCV build resizes with arithmetic that the GPU kernel does not reproduce"
JOB = struct.Struct("3P 2d 20i q")
JOBS_PER_LAUNCH = 28  # Mirrored in render.cu.


class DrawJob(NamedTuple):
    """A run of pictures to draw, as HWC, at the geometry's resized size."""

    source_address: int
    output_address: int
    format: PixelFormat
    geometry: Geometry
    layers: int = 1
    as_rgb: bool = False

    def continues(self, earlier: Self) -> bool:
        """Tells whether this job's pictures are like the earlier job's, and lie right behind them."""
        is_next = self.source_address == earlier.source_address + earlier.layers * earlier.format.nbytes
        return is_next and (self.format, self.geometry) == (earlier.format, earlier.geometry)

    def pack(self) -> bytes:
        pixels, place = self.format, self.geometry
        # OpenCV takes the reciprocal of the scale, which is not always source / resized.
        step_y = 1.0 / (place.resized_hw[0] / place.source_hw[0])
        step_x = 1.0 / (place.resized_hw[1] / place.source_hw[1])
        table = pixels.table.nodes.data_ptr() if pixels.table else 0
        return JOB.pack(
            self.source_address, self.output_address, table, step_y, step_x,
            pixels.layout, pixels.orientation, *pixels.stored_hw,
            *place.resized_hw, *place.source_hw, *place.origin_xy,
            *pixels.conversion, self.as_rgb, self.layers, pixels.nbytes,
        )  # fmt: skip


def launches(jobs: Sequence[DrawJob]) -> Iterator[kernel.Launch]:
    for name, has_table in (("draw", False), ("draw_mapped", True)):
        own = (job for job in jobs if bool(job.format.table) == has_table)
        while group := list(itertools.islice(own, JOBS_PER_LAUNCH)):
            argument = b"".join(job.pack() for job in group).ljust(JOB.size * JOBS_PER_LAUNCH, b"\0")
            pixels = max(math.prod(job.geometry.resized_hw) for job in group)
            yield kernel.Launch(kernel.RENDER, name, argument, pixels, len(group), max(job.layers for job in group))


def draw(card: Card, source: torch.Tensor, pixels: PixelFormat, geometry: Geometry | None = None) -> torch.Tensor:
    """Returns the picture as OpenCV shows it, or resizes it, as BGR (H, W, 3). Uses the current stream."""
    geometry = geometry or unchanged(pixels.shown_hw)
    output = source.new_empty((*geometry.resized_hw, 3))
    card.launch(launches([DrawJob(source.data_ptr(), output.data_ptr(), pixels, geometry)]))
    return output


def draws_the_same(
    card: Card, source: torch.Tensor, pixels: PixelFormat, expected: np.ndarray, geometry: Geometry | None = None
) -> bool:
    return np.array_equal(draw(card, source, pixels, geometry).cpu().numpy(), expected)


def require_exact_resize(card: Card) -> None:
    """Raises `NotExact` unless the kernel runs, and resizes as this OpenCV does."""
    try:
        matches = card.keep(_resize_matches_opencv)
    except NotExact as refusal:
        raise NotExact(f"the GPU kernel cannot run: {refusal}") from None
    if not matches:
        raise NotExact(RESIZE_MISMATCH)


def _resize_matches_opencv(card: Card) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (173, 211, 3), dtype=np.uint8)
    pixels, source = PixelFormat(Layout.BGR, (173, 211)), card.upload(torch.from_numpy(noise))
    for size_hw in ((61, 97), (160, 192), (333, 402)):
        expected = cv2.resize(noise, size_hw[::-1], interpolation=cv2.INTER_LINEAR)
        geometry = Fit(size_hw, auto=False, stretch=True).place(pixels.shown_hw)
        if not draws_the_same(card, source, pixels, expected, geometry):
            return False
    return True
