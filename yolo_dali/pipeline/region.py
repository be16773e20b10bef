"""An image within a larger buffer. It is much cheaper than a tensor view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from yolo_dali.device.card import Card


class Region(NamedTuple):
    buffer: torch.Tensor
    offset: int
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, image: torch.Tensor) -> Region:
        return cls(image.view(-1), 0, tuple(image.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    @property
    def address(self) -> int:
        return self.buffer.data_ptr() + self.offset


def allocate(card: Card, shapes: Sequence[tuple[int, ...]]) -> list[Region]:
    """Regions that follow each other in one new buffer."""
    *offsets, total = itertools.accumulate(map(math.prod, shapes), initial=0)
    buffer = card.empty(total)
    return [Region(buffer, offset, shape) for offset, shape in zip(offsets, shapes, strict=True)]


def stack(regions: Sequence[Region], card: Card | None) -> torch.Tensor:
    """Copies images of one shape into memory that belongs to the caller, on the caller's stream."""
    runs: list[tuple[torch.Tensor, int, int]] = []
    for region in regions:
        joins = bool(runs) and runs[-1][0] is region.buffer and runs[-1][2] == region.offset
        runs.append((region.buffer, runs.pop()[1] if joins else region.offset, region.offset + region.nbytes))
    parts = [buffer[start:end] for buffer, start, end in runs]
    if card is None:  # torch would copy on threads that then spin, and take cores from the decoders.
        return torch.from_numpy(np.concatenate([part.numpy() for part in parts])).view(-1, *regions[0].shape)
    for buffer, _, _ in runs:
        card.lend(buffer)
    return torch.cat(parts).view(-1, *regions[0].shape)
