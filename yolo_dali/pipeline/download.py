"""Brings results to the host as arrays that the caller owns."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np
import torch

from yolo_dali.gpu.card import Card
from yolo_dali.gpu.lane import Lane
from yolo_dali.picture import Pixels

MAX_PINNED_BYTES = 2**30

# Sizes of the pinned arrays that are alive, by id. Finalisers change it, so it takes no lock.
_pinned: dict[int, int] = {}


def download(card: Card, lane: Lane, tensors: Sequence[torch.Tensor]) -> list[Pixels]:
    """The arrays are complete once the lane is.

    They live in pinned memory, which the card fills at no cost to the CPU. Once callers keep
    `MAX_PINNED_BYTES` of those, further arrays are ordinary ones.
    """
    room = MAX_PINNED_BYTES - sum(_pinned.copy().values())
    arrays = []
    for tensor in tensors:
        nbytes = tensor.numel()
        block_bytes = 1 << (nbytes - 1).bit_length()  # torch rounds pinned blocks up like this.
        if (room := room - block_bytes) >= 0:
            flat = card.pinned(nbytes).numpy()
            _pinned[id(flat.base)] = block_bytes
            weakref.finalize(flat.base, _pinned.pop, id(flat.base), None).atexit = False
        else:
            flat = np.empty(nbytes, np.uint8)
        lane.copy(flat.ctypes.data, tensor.data_ptr(), nbytes)
        arrays.append(flat.reshape(tensor.shape))
    return arrays
