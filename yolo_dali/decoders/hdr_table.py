"""Reads out the table by which swscale maps HDR to SDR.

The table has a node at every 1024th value of 16-bit red, green and blue. A colour that lies on a node maps to that
node's value. The outermost nodes lie at 65536, just out of reach, so their values are worked out from colours nearby.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from yolo_dali.render.pictures import Pixels
from yolo_dali.runtime.errors import NotExact

NODES, STEP, WHITE = 65, 1024, 65535
STRIDES = np.array([NODES * NODES, NODES, 1], np.int32)
# A ranking of red, green, blue and the node's own level picks one of the 24 tetrahedra around a node. The gaps between
# the levels are the weights of its other corners.
LEVELS = ((0, 1, 3, 7), (0, 4, 6, 7), (0, 1, 12, 13), (0, 37, 110, 251))


def measure_table(mapped: Callable[[Pixels], Pixels]) -> Pixels:
    """Returns each node's red, green, blue and one unused value, in 16 bits. `mapped` takes rows of colours."""
    nodes = np.indices((NODES,) * 3, np.int32).reshape(3, -1).T
    seen = mapped(np.minimum(nodes * STEP, WHITE))
    # Beside an outer node, 1/1024 of a colour is an inner node's. Rounding leaves one value possible, or two.
    inner = seen[np.minimum(nodes, NODES - 2) @ STRIDES]
    is_outer = (nodes == NODES - 1).any(1, keepdims=True)
    low = np.maximum(-((inner - STEP * seen) // (STEP - 1)), 0)
    high = np.where(is_outer, np.minimum((STEP * seen - inner) // (STEP - 1) + 1, WHITE), low)
    for levels in LEVELS:
        offsets = np.array(list(itertools.permutations(levels)), np.int32)
        colours = (nodes[(low < high).any(1), None] * STEP + offsets[:, :3] - offsets[:, 3:]).reshape(-1, 3)
        colours = np.maximum(colours[(colours <= WHITE).all(1)], 0)
        _narrow(low, high, colours, mapped(colours))
    if (low > high).any():
        raise NotExact("OpenCV maps HDR colours in a way the kernel does not")
    return np.pad(low.astype(np.uint16), [(0, 0), (0, 1)])


def _narrow(low: Pixels, high: Pixels, colours: Pixels, seen: Pixels) -> None:
    """Rules out the values of each colour's nearest node that cannot have given what was seen."""
    nearest = (colours + STEP // 2) // STEP @ STRIDES
    cell, parts = np.divmod(colours, STEP)
    # A colour is a blend of the corners at which it arrives as each of its parts is rounded up in turn.
    bounds = np.pad(np.sort(parts), [(0, 0), (1, 1)], constant_values=(0, STEP))
    least, most, own_weight = (np.zeros_like(seen) for _ in range(3))
    for below, above in itertools.pairwise(bounds.T[..., None]):
        corner, weight = (cell + (parts >= above)) @ STRIDES, above - below
        least += weight * low.take(corner, 0)
        most += weight * high.take(corner, 0)
        own_weight += weight * (corner == nearest)[:, None]
    doubt = own_weight * (high - low).take(nearest, 0)
    for bound, step, is_ruled_out in (
        (low, 1, (most - doubt) // STEP < seen),
        (high, -1, (least + doubt) // STEP > seen),
    ):
        which, channel = np.nonzero(is_ruled_out)
        bound[nearest[which], channel] += step  # Once for a node, however often it is listed.
