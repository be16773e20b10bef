"""An exact letterbox for your own DALI graphs, made of stock operators only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, math, types

from yolo_dali.render.geometry import PAD_GREY, Fit, leading_pad
from yolo_dali.runtime import arguments

Node = Any  # DALI's own annotations do not cover arithmetic on its nodes.


class _Taps(NamedTuple):
    """For each output position on one axis: two source indices, and their 11-bit weights."""

    indices: tuple[Node, Node]
    weights: tuple[Node, Node]


def letterbox(
    images: Node,
    img_size: int | Sequence[int] = 640,
    stride: int = 32,
    auto: bool = True,
    *,
    return_geometry: bool = False,
    shape: Node = None,
) -> Node:
    """Turns uint8 HWC images into CHW, or FHWC sequences into FCHW, with YOLOv5's letterbox.

    Call it in a `@pipeline_def`. `img_size` is a number or [height, width]; `auto` pads only to a multiple of `stride`.

    With `return_geometry`, returns (images, scale, padding): for each sample, a float64 scale and
    the int32 (left, top) padding, both on the CPU.

    `shape` gives the images' shapes as a CPU node. Only DALI's older executor needs it, and only for
    images on the GPU, whose shapes it cannot read.
    """
    fit = Fit(arguments.size_hw("img_size", img_size), arguments.whole("stride", stride), bool(auto))
    shape = _int(images.shape() if shape is None else shape)
    source_hw = (_double(shape[-3]), _double(shape[-2]))
    scale, resized_hw, output_hw = fit.solve(source_hw, math.min, math.max, _nearest_of_double)
    output_hw = [_int(side) if auto else types.Constant(np.int32(side), device="cpu") for side in output_hw]
    top, left = map(leading_pad, output_hw, resized_hw)
    rows = _taps(source_hw[0], resized_hw[0], fit.target_hw[0], are_columns=False)
    columns = _taps(source_hw[1], resized_hw[1], fit.target_hw[1], are_columns=True)

    # An image is handled as a sequence of one frame.
    frames = fn.reshape(images, shape=fn.cat(np.array([-1], np.int32), shape[-3:]), layout="FHWC")
    padded = fn.slice(
        _resized(frames, rows, columns),
        start=fn.stack(0 - top, 0 - left),
        shape=fn.stack(*output_hw),
        axes=[2, 3],
        out_of_bounds_policy="pad",
        fill_values=PAD_GREY,
    )
    output = fn.reshape(padded, shape=fn.cat(shape[:-3], fn.stack(shape[-1], *output_hw)))
    # The rank is known only at run time. Broadcasting labels an image CHW, and leaves a sequence FCHW.
    output = output | types.Constant(np.zeros((1, 1, 1), np.uint8), layout="CHW", device=images.device)
    return (output, scale, fn.stack(left, top)) if return_geometry else output


def _resized(frames: Node, rows: _Taps, columns: _Taps) -> Node:
    """FHWC to FCHW, in the integer arithmetic of render.cu's `blend`."""
    column_weights = [fn.reshape(weight, shape=[-1, 1, 1, 1]) for weight in columns.weights]
    by_row = fn.transpose(frames, perm=[1, 0, 2, 3])
    blended = 2
    for row_index, row_weight in zip(*rows, strict=True):
        by_column = fn.transpose(_take(by_row, row_index), perm=[2, 1, 3, 0])
        first, second = (_take(by_column, index) for index in columns.indices)
        line = (first * column_weights[0] + second * column_weights[1]) // 16
        blended = blended + line * fn.reshape(row_weight, shape=[1, 1, 1, -1]) // 65536
    return fn.transpose(fn.cast(blended // 4, dtype=types.UINT8), perm=[1, 2, 3, 0], output_layout="FCHW")


def _take(data: Node, indices: Node) -> Node:
    """Gathers along the first axis. DALI can do that only to frames, so the axis poses as one."""
    return fn.sequence_rearrange(fn.reshape(data, layout="FABC"), new_order=indices)


def _taps(source: Node, resized: Node, limit: int, are_columns: bool) -> _Taps:
    """render.cu's `tap`, with the same mix of double and float."""
    centres = _double(types.Constant(np.arange(limit, dtype=np.float32) + 0.5, device="cpu")[:resized])
    position = fn.cast(centres * (1 / (_double(resized) / source)) - 0.5, dtype=types.FLOAT)
    fraction = position - math.floor(position)
    first, last = _int(math.floor(position)), _int(source) - 1
    if are_columns:
        fraction = fraction * ((first >= 0) & (first < last))
    return _Taps(
        (math.clamp(first, 0, last), math.clamp(first + 1, 0, last)),
        (_nearest_of_double(_double((1 - fraction) * 2048)), _nearest_of_double(_double(fraction * 2048))),
    )


def _nearest_of_double(value: Node) -> Node:
    """Rounds half to even, which DALI's cast does not: at this magnitude a double has no fraction."""
    return _int(value + 1.5 * 2**52 - 1.5 * 2**52)


def _double(value: Node) -> Node:
    return fn.cast(value, dtype=types.FLOAT64)


def _int(value: Node) -> Node:
    return fn.cast(value, dtype=types.INT32)
