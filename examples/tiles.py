"""Crops from one decoding: python tiles.py SOURCE"""

import math
import sys

import torch

from yolo_dali import LoadImages


def lower_half(size_hw):
    """A region of interest. For pictures of one size, a plain list will do: [(0, 540, 1920, 1080)]."""
    height, width = size_hw
    return [(0, height // 2, width, height)]


def overlapping_tiles(size_hw, side=1280, overlap=256):
    """Tiles of one size, so that they share a batch."""

    def starts(length):
        steps = math.ceil((length - side) / (side - overlap))
        return [0] if steps < 1 else [(length - side) * step // steps for step in range(steps + 1)]

    height, width = size_hw
    return [(x, y, min(x + side, width), min(y + side, height)) for y in starts(height) for x in starts(width)]


if __name__ == "__main__":
    with LoadImages(sys.argv[1]) as loader:
        for crops in (lower_half, overlapping_tiles):
            for batch in loader.batches(32, crops=crops):
                boxes = torch.tensor([[100, 100, 200, 200]] * len(batch))  # Your model's, with their images' indices.
                print(batch.frame_numbers, batch.to_source(boxes, torch.arange(len(batch))).tolist())
