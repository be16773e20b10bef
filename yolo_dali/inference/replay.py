"""`Replay`: a model's results for one frame at a time, at the speed of a batch."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from yolo_dali.device.card import Card, card_of
from yolo_dali.inference.graph import WIDTH, Graph, joined, same_bits
from yolo_dali.runtime import arguments
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.logs import fallback_log

MAX_GRAPHS = 32
MISSES_TO_DISPLACE = 8  # If each miss displaced a graph, a cycle of many shapes would be slower than no graphs.
LONE_FRAMES_TO_CAPTURE = 3  # A capture costs about as much as three plain passes.
MAX_FAILURES = 3  # One failed capture proves nothing, as a thread that waits for the whole GPU also breaks it.
MIN_WIDE_FRAMES = 3  # Fewer frames run faster one after another than padded to the graph's width.


_calling = threading.local()


def is_running() -> bool:
    return getattr(_calling, "depth", 0) > 0


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Marks calls of a model that are ours, and that `work_ahead` therefore leaves alone."""
    _calling.depth = getattr(_calling, "depth", 0) + 1
    try:
        yield
    finally:
        _calling.depth -= 1


class Replay:
    """Wraps a PyTorch YOLOv5 model. On a batch, it returns what the model gives for each image alone, bit for bit.

    It is as fast as a batch, since it runs single-frame passes side by side as one CUDA graph. Hooks do not run.
    `reason` says why it calls the model frame by frame, where it does. Other attributes are the model's.
    """

    def __init__(self, model: torch.nn.Module, *, width: int = WIDTH) -> None:
        """`width` passes run side by side, and each needs memory of its own."""
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"Replay takes a PyTorch model, got {type(model).__name__}")
        self._model, self._full_width, self.reason = model, arguments.whole("width", width, 1, WIDTH), ""
        self._graphs: dict[Hashable, Graph] = {}  # The one that was used last is last.
        self._misses: collections.Counter[Hashable] = collections.Counter()
        self._refusal = "" if getattr(model, "pt", True) else "it is an exported model"
        self._failures = 0
        self._busy = threading.Lock()
        self._done: torch.cuda.Event | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Replay, width=self._full_width), (self._model,)

    def __call__(self, images: torch.Tensor, **options: Any) -> Any:
        if not isinstance(images, torch.Tensor) or images.ndim != 4 or not len(images):
            got = tuple(images.shape) if isinstance(images, torch.Tensor) else type(images).__name__
            raise ValueError(f"images must be a tensor of shape (N, 3, H, W) with N at least 1, got {got}")
        with self._busy, torch.no_grad(), running():
            card = card_of(images.device)
            if reason := self._why_no_graph(card, options):
                self._report_fallback(reason)
                return self._singly(images, **options)
            assert card
            with torch.cuda.device(card.device):
                stream = torch.cuda.current_stream()
                if self._done:  # The last call may have been on another stream.
                    stream.wait_event(self._done)
                parts = [p for wide in images.split(self._full_width) for p in wide.split(self._width(wide))]
                results = joined([self._replayed(card, part) for part in parts])
                self._done = stream.record_event()
            return results

    def _why_no_graph(self, card: Card | None, options: dict[str, Any]) -> str:
        if card is None:
            return "the images are not on a GPU"
        if torch.is_autocast_enabled():
            return "autocast is on"
        return self._refusal or next((f"`{name}` is set" for name, value in options.items() if value), "")

    def _replayed(self, card: Card, images: torch.Tensor) -> Any:
        key = (self._width(images), images.shape[1:], images.dtype)
        if graph := self._graphs.pop(key, None):
            self._graphs[key] = graph
            return graph(images)
        results = self._singly(images)
        self._misses[key] += 1
        repays = len(images) > 1 or self._misses[key] >= LONE_FRAMES_TO_CAPTURE
        has_room = len(self._graphs) < MAX_GRAPHS
        if not self._refusal and ((repays and has_room) or self._misses[key] >= MISSES_TO_DISPLACE):
            del self._misses[key]
            self._capture(card, images, results, key)
        return results

    def _capture(self, card: Card, images: torch.Tensor, expected: Any, key: Hashable) -> None:
        try:
            if not self._graphs:
                self._pool = torch.cuda.graph_pool_handle()
            graph = Graph(self._model, images, self._width(images), card, self._pool)
            if not same_bits(graph(images), expected):
                raise NotExact("a CUDA graph of it gives other results")
        except (NotExact, RuntimeError) as error:
            self._failures += 1
            if isinstance(error, NotExact):
                self._refusal = str(error)
            elif self._failures == MAX_FAILURES:
                self._refusal = f"it cannot be captured ({str(error.__context__ or error).splitlines()[0]})"
            if self._refusal:
                self._report_fallback(self._refusal)
        else:
            self._graphs[key], self._failures = graph, 0
            if len(self._graphs) > MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]

    def _singly(self, images: torch.Tensor, **options: Any) -> Any:
        # TensorRT returns the same buffer each time.
        return joined([tree_map_only(torch.Tensor, torch.clone, self._model(i, **options)) for i in images.split(1)])

    def _report_fallback(self, reason: str) -> None:
        if reason != self.reason:
            self.reason = reason
            fallback_log.warning("The model is called frame by frame, because %s", reason)

    def _width(self, images: torch.Tensor) -> int:
        return self._full_width if len(images) >= min(MIN_WIDE_FRAMES, self._full_width) else 1
