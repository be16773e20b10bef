"""A model that really detects: it finds bright spots, and is quick enough to be run thousands of times."""

import numpy as np
import torch

CELL = 8


class Spots(torch.nn.Module):
    """Each cell that is brighter than a half gives a box of three cells. Its class is its brightest channel."""

    stride = torch.tensor([32.0])

    def __init__(self):
        super().__init__()
        self.names = {0: "person", 1: "=green", 2: "blue"}
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    def forward(self, images):
        cells = torch.nn.functional.avg_pool2d(images, CELL)
        rows, columns = (torch.arange(side, device=images.device) * CELL + CELL / 2 for side in cells.shape[2:])
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)
        colours = cells.flatten(2).transpose(1, 2)
        brightness = colours.amax(2, keepdim=True)
        boxes = torch.cat([centres, torch.full_like(centres, 3 * CELL)], 1).expand(len(images), -1, -1)
        return torch.cat([boxes, brightness * (brightness > 0.5), colours / brightness.clamp(min=0.01)], 2)


def picture(size_hw, spots):
    """`spots` are (x, y, class). Each is a square of one cell, from that corner."""
    pixels = np.full((*size_hw, 3), 30, np.uint8)
    for x, y, kind in spots:
        pixels[y : y + CELL, x : x + CELL, 2 - kind] = 255
    return pixels
