"""A CUDA graph of single-frame passes that run side by side, and the measures by which its width is chosen."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from yolo_dali.device.captures import no_decoder_starts_or_ends
from yolo_dali.device.card import Card
from yolo_dali.runtime.limits import available_bytes

WIDTH = 8

_capturing = threading.Lock()  # All graphs are captured on the same streams.


class Streams:
    """Graphs get streams of their own. torch also hands its pool's streams to others, whose work would be captured."""

    def __init__(self, card: Card) -> None:
        self._streams = [card.new_stream() for _ in range(WIDTH)]
        self.all = [torch.cuda.ExternalStream(stream.handle, card.device) for stream in self._streams]


class Graph:
    """Graphs that share a `pool` of memory must run one after another."""

    def __init__(self, model: torch.nn.Module, images: torch.Tensor, width: int, card: Card, pool: Any) -> None:
        """The model must just have run on such images, which sets up cuDNN and YOLOv5's grids."""
        with torch.inference_mode(False):  # What is made in that mode cannot be changed outside it.
            self._images = torch.zeros(width, *images.shape[1:], dtype=images.dtype, device=images.device)
        # YOLOv5 drops its grids at the next change of shape, and the graph goes on reading them.
        self._state = [tensor.detach() for tensor in _tensors([vars(module) for module in model.modules()])]
        self._graph = torch.cuda.CUDAGraph()
        first, *others = card.keep(Streams).all[:width]
        with _capturing, no_decoder_starts_or_ends(), torch.cuda.stream(first):
            # The capture is relaxed, so that other threads may go on allocating and freeing.
            with torch.inference_mode(False):
                self._graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                self._results = self._side_by_side(model, first, others)
            except BaseException:
                # torch tidies its allocator and generators only after a capture that succeeds, so it is given one.
                cuda.cuStreamEndCapture(first.cuda_stream)
                cuda.cuStreamBeginCapture(first.cuda_stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
                self._images.zero_()
                raise
            finally:
                self._graph.capture_end()

    def __call__(self, images: torch.Tensor) -> Any:
        self._images[: len(images)] = images
        self._graph.replay()
        return tree_map_only(torch.Tensor, lambda result: result[: len(images)].clone(), self._results)

    def _side_by_side(self, model: torch.nn.Module, first: torch.cuda.Stream, others: Sequence[Any]) -> Any:
        results = []
        for stream in others:
            stream.wait_stream(first)
        try:
            for stream, image in zip([first, *others], self._images.split(1), strict=True):
                with torch.cuda.stream(stream):
                    results.append(model(image))
        finally:
            for stream in others:
                first.wait_stream(stream)
        return joined(results)


def joined(results: Sequence[Any]) -> Any:
    """Joins the tensors of several results along the batch. The results must have one structure."""
    if len(results) == 1:
        return results[0]
    return tree_map(lambda *parts: torch.cat(parts) if torch.is_tensor(parts[0]) else parts[0], *results)


def same_bits(results: Any, expected: Any) -> bool:
    return all(
        a.shape == b.shape and torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))
        for a, b in zip(_tensors(results), _tensors(expected), strict=False)
    )


def free_bytes(device: torch.device) -> int:
    """What torch holds and does not use counts as free."""
    if device.type != "cuda":
        return available_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def power_of_two(room: float, most: int) -> int:
    """Returns the largest power of two that fits into the room, but at least 1 and at most `most`."""
    return min(1 << max(int(room).bit_length() - 1, 0), most)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
