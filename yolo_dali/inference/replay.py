"""`Replay`: a model's results for one frame at a time, at the speed of a batch, from a CUDA graph."""

import collections
import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from yolo_dali.device.captures import no_decoder_starts_or_ends
from yolo_dali.device.card import Card, card_of
from yolo_dali.runtime import arguments
from yolo_dali.runtime.errors import NotExact
from yolo_dali.runtime.limits import available_bytes
from yolo_dali.runtime.logs import fallback_log

WIDTH = 8

_capturing = threading.Lock()  # All graphs are captured on the same streams.
MAX_GRAPHS = 32
MISSES_TO_DISPLACE = 8  # If each miss displaced a graph, a cycle of many shapes would be slower than no graphs.
LONE_FRAMES_TO_CAPTURE = 3  # A capture costs about as much as three plain passes.
MAX_FAILURES = 3  # One failed capture proves nothing, as a thread that waits for the whole GPU also breaks it.
MIN_WIDE_FRAMES = 3  # Fewer frames run faster one after another than padded to the graph's width.


_calling = threading.local()


class Streams:
    """Graphs get streams of their own. torch also hands its pool's streams to others, whose work would be captured."""

    def __init__(self, card: Card) -> None:
        self._streams = [card.new_stream() for _ in range(WIDTH)]
        self.all = [torch.cuda.ExternalStream(stream.handle, card.device) for stream in self._streams]


class Graph:
    """Graphs that share a `pool` of memory must run one after another."""

    def __init__(self, model: torch.nn.Module, images: torch.Tensor, width: int, card: Card, pool: Any) -> None:
        """Captures the graph. The model must just have run on such images, which sets up cuDNN and YOLOv5's grids."""
        with torch.inference_mode(False):  # What is made in that mode cannot be changed outside it.
            self._images = torch.zeros(width, *images.shape[1:], dtype=images.dtype, device=images.device)
        # YOLOv5 drops its grids at the next change of shape, and the graph goes on reading them.
        attributes = (value for module in model.modules() for value in vars(module).values())
        filled = [value for value in attributes if not isinstance(value, dict) or value]  # Empty hook tables cost time.
        self._state = [tensor.detach() for tensor in _tensors(filled)]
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
    """Returns the device's free memory, including what torch holds and does not use."""
    if device.type != "cuda":
        return available_bytes()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def power_of_two(room: float, most: int) -> int:
    """Returns the largest power of two that fits into the room, but at least 1 and at most `most`."""
    return min(1 << max(int(room).bit_length() - 1, 0), most)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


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

    A plain batch gives slightly other numbers. This runs `width` single-frame passes side by side as one CUDA graph,
    and each needs memory of its own. A new shape costs about three passes, and the graphs of 32 shapes are kept.

    Hooks do not run, and no gradients are recorded. Weights that you change in place take effect, but after `half()`
    or `to()` you need a new `Replay`. Other attributes are the model's.

    It calls the model frame by frame without a GPU, under autocast, with options such as `augment=True`, and if the
    model is exported or cannot be captured. Its `reason` then says why.
    """

    def __init__(self, model: torch.nn.Module, *, width: int = WIDTH) -> None:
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
