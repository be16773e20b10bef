"""Reads out of PyAV's swscale the table by which it maps HDR to SDR.

The table has a node at every 1024th value of 16-bit red, green and blue. A colour that lies on a node maps to that
node's value. The outermost nodes lie at 65536, just out of reach, so their values are worked out from colours nearby.
"""

from __future__ import annotations

import itertools
from fractions import Fraction

import av
import numpy as np

from yolo_dali.render.pictures import Pixels
from yolo_dali.runtime.errors import NotExact

NODES, STEP, WHITE = 65, 1024, 65535
STRIDES = np.array([NODES * NODES, NODES, 1], np.int32)
CANVAS_SIDE, CANVAS_FORMAT = 256, "rgba64le"
# A ranking of red, green, blue and the node's own level picks one of the 24 tetrahedra around a node. The gaps between
# the levels are the weights of its other corners.
LEVELS = ((0, 1, 3, 7), (0, 4, 6, 7), (0, 1, 12, 13), (0, 37, 110, 251))


class _Swscale:
    """Maps any colours as it would those of this frame."""

    def __init__(self, frame: av.VideoFrame) -> None:
        # Only a filter's copy of a frame keeps its side data.
        resize = f"{CANVAS_SIDE}:{CANVAS_SIDE}"
        copier = _graph(frame, ("crop", "2:2:0:0"), ("scale", resize), ("format", CANVAS_FORMAT))
        copier.vpush(frame)
        self._canvas = copier.vpull()
        self._mapper = _graph(self._canvas, ("scale", "out_transfer=bt709:out_primaries=bt709"))

    def map(self, colours: Pixels) -> Pixels:
        pages = np.zeros((-(-len(colours) // CANVAS_SIDE**2), CANVAS_SIDE, CANVAS_SIDE, 4), np.uint16)
        listed = pages.reshape(-1, 4)[: len(colours), :3]
        listed[:] = colours
        for page in pages:
            _pixels_of(self._canvas)[:] = page
            self._mapper.vpush(self._canvas)
            page[:] = _pixels_of(self._mapper.vpull())
        return listed.astype(np.int32)


def _graph(frame: av.VideoFrame, *steps: tuple[str, str]) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    graph.link_nodes(source, *(graph.add(*step) for step in steps), graph.add("buffersink"))
    return graph


def _pixels_of(canvas: av.VideoFrame) -> Pixels:
    rows: Pixels = np.frombuffer(canvas.planes[0], np.uint16)  # type: ignore[call-overload, unused-ignore]
    return rows.reshape(CANVAS_SIDE, -1, 4)[:, :CANVAS_SIDE]


def measure_table(frame: av.VideoFrame) -> Pixels:
    """For the frame's tags and mastering display: each node's red, green, blue and one unused value, in 16 bits."""
    swscale, nodes = _Swscale(frame), np.indices((NODES,) * 3, np.int32).reshape(3, -1).T
    seen = swscale.map(np.minimum(nodes * STEP, WHITE))
    # Beside an outer node, 1/1024 of a colour is an inner node's. Rounding leaves one value possible, or two.
    inner = seen[np.minimum(nodes, NODES - 2) @ STRIDES]
    is_outer = (nodes == NODES - 1).any(1, keepdims=True)
    low = np.maximum(-((inner - STEP * seen) // (STEP - 1)), 0)
    high = np.where(is_outer, np.minimum((STEP * seen - inner) // (STEP - 1) + 1, WHITE), low)
    for levels in LEVELS:
        offsets = np.array(list(itertools.permutations(levels)), np.int32)
        colours = (nodes[(low < high).any(1), None] * STEP + offsets[:, :3] - offsets[:, 3:]).reshape(-1, 3)
        colours = np.maximum(colours[(colours <= WHITE).all(1)], 0)
        _narrow(low, high, colours, swscale.map(colours))
    if (low > high).any():
        raise NotExact("PyAV maps HDR colours in a way the kernel does not")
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
