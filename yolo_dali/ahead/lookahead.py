"""Answers a loop's calls of its model from passes that were made ahead, and side by side."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from yolo_dali.ahead.state import ModelState, is_repeatable
from yolo_dali.inference.replay import WIDTH, Replay, free_bytes, power_of_two
from yolo_dali.loaders.batch import scaled

MAX_SETTINGS = 4  # A tracker asks for two. A threshold that changes with each frame must not fill the memory.
MAX_FRAMES = 32
PLAIN_CALLS = 2  # These come first, so that a lone picture, or a model that keeps changing, costs nothing extra.
FIRST_REST_CALLS, LONGEST_REST_CALLS = 32, 1024
DEVICE_TYPES = ("cuda",)  # A CPU gains nothing by doing the same passes earlier.


@dataclass(eq=False)
class Upcoming:
    """The letterboxes of frames that follow each other and have one shape. Each part is uint8 (N, 3, H, W)."""

    parts: Sequence[torch.Tensor]
    following: Upcoming | None = None

    def __post_init__(self) -> None:
        self.count, self.shape = sum(map(len, self.parts)), self.parts[0].shape[1:]


class Place(NamedTuple):
    frames: Upcoming
    row: int


class Window:
    """Runs the model on the current stream. Any other stream may then take the results, each of them once."""

    def __init__(self, first: Place, size: int, like: torch.Tensor, model: Callable[[torch.Tensor], Any]) -> None:
        self.frames, self.rows, self.taken = first.frames, range(first.row, first.frames.count)[:size], set[int]()
        for part in self.frames.parts:
            if part.is_cuda:
                part.record_stream(torch.cuda.current_stream(part.device))
        letterboxes = torch.cat(list(self.frames.parts))[self.rows.start : self.rows.stop].to(like.device)
        self._images = scaled(letterboxes, like.dtype)
        self._leaves, self._structure = tree_flatten(model(self._images))
        self._predictions = self._leaves[0].clone()  # The caller may change those that it is given.
        self._ready = torch.cuda.current_stream(like.device).record_event() if like.is_cuda else None
        self._kept: dict[Hashable, dict[int, Any]] = {}

    def has(self, place: Place) -> bool:
        return place.frames is self.frames and place.row in self.rows

    @property
    def next_place(self) -> Place | None:
        if self.rows.stop < self.frames.count:
            return Place(self.frames, self.rows.stop)
        return Place(self.frames.following, 0) if self.frames.following else None

    def image_at(self, row: int, dtype: torch.dtype) -> torch.Tensor | None:
        """Returns a copy of the row's input, once the window is in use."""
        index = row - self.rows.start
        return self._images[index : index + 1].clone() if self.taken and self._images.dtype == dtype else None

    def take(self, row: int, image: torch.Tensor, is_untouched: bool) -> Any:
        """Returns the model's result, or None unless it was made from this very image."""
        if self._ready:
            self._ready.synchronize()
            for tensor in (self._images, self._predictions, *filter(torch.is_tensor, self._leaves)):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            self._ready = None
        index = row - self.rows.start
        if row in self.taken or not _is_same(image, self._images[index : index + 1], is_untouched):
            return None
        self.taken.add(row)
        own = [leaf[index : index + 1] if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        return tree_unflatten(own, self._structure)

    def suppressed(
        self,
        row: int,
        predictions: torch.Tensor,
        settings: Hashable,
        suppress: Callable[[torch.Tensor], Sequence[Any]],
        is_untouched: bool,
    ) -> Any:
        """Returns the row's share of what `suppress` makes of a batch, or None if these are other predictions."""
        index = row - self.rows.start
        if not _is_same(predictions, self._predictions[index : index + 1], is_untouched):
            return None
        if settings not in self._kept and len(self._kept) < MAX_SETTINGS:
            self._kept[settings] = dict(enumerate(suppress(self._predictions[index:]), row))
        return self._kept.get(settings, {}).pop(row, None)


def _is_same(given: torch.Tensor, own: torch.Tensor, is_untouched: bool) -> bool:
    is_alike = (given.shape, given.dtype, given.device) == (own.shape, own.dtype, own.device)
    return is_alike and (is_untouched or torch.equal(given, own))


def pays_on(device: torch.device) -> bool:
    return device.type in DEVICE_TYPES


class _WholeBatch(torch.nn.Module):
    """`Replay` gives each image the bits that it has alone. A batch that passes for one image keeps its own."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, planes: torch.Tensor) -> Any:
        outputs = self.model(planes.view(-1, 3, *planes.shape[2:]))
        return tree_map_only(torch.Tensor, lambda output: output[None], outputs)


class Lookahead:
    """Serves one model on one thread. Whatever it returns, the model would return now, bit for bit.

    While the loop works through one window of frames, the next runs on a stream of its own. Any other input, such as
    a batch of cameras, runs at once, as one CUDA graph.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._rest_calls, self._next_rest_calls = 0, FIRST_REST_CALLS
        self._windows: list[Window] = []
        self._state: ModelState | None = None
        self._stream: torch.cuda.Stream | None = None
        self._last: tuple[Window, int] | None = None

    def __call__(
        self, image: torch.Tensor, place: Place | None, plain: Callable[[], Any], is_untouched: bool = False
    ) -> Any:
        """Returns what `plain` would, which calls the model on `image`. `place` is that of the loop's current frame.

        `is_untouched` says that no code of the user's has run since the image was made from that frame.
        """
        self._last = None
        if not (self._state and self._state.holds()):
            self._start_over()
        assert self._state
        is_usual = image.shape[1] == 3 and image.is_contiguous() and image.is_floating_point()
        if not (self._state.is_pure and is_usual) or image.requires_grad:
            return self._alone(plain)
        if self._replay is None:
            outputs = self._alone(plain)
            self._plain_calls += 1
            if self._plain_calls == PLAIN_CALLS and is_repeatable(self._model, image, outputs):
                self._plan(image, outputs)
            return outputs
        self._rest_calls = max(self._rest_calls - 1, 0)
        window = self._window_at(place, image) if place and (1, *place.frames.shape) == image.shape else None
        if place and window and (outputs := window.take(place.row, image, is_untouched)) is not None:
            self._last = window, place.row
            # The next window waits for the second frame, so that the first frame's NMS has the GPU to itself.
            if len(self._windows) == 1 and len(window.taken) > 1 and (following := window.next_place):
                self._start(following, image)
            return outputs
        if image.numel() > self._graph_numbers:
            return self._alone(plain)
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            outputs = self._alone(functools.partial(self._whole_batch, image.flatten(0, 1)[None]))
            return tree_map_only(torch.Tensor, lambda output: output[0], outputs)
        self._start_over()
        return self._alone(plain)

    def image_at(self, place: Place | None, dtype: torch.dtype) -> torch.Tensor | None:
        """Returns the frame's letterbox, scaled for the model, if that has been made already."""
        is_made = place and self._windows and self._windows[0].has(place)
        return self._windows[0].image_at(place.row, dtype) if place and is_made else None

    def suppressed(
        self,
        predictions: torch.Tensor,
        settings: Hashable,
        suppress: Callable[[torch.Tensor], Sequence[Any]],
        is_untouched: bool = False,
    ) -> Any:
        """Returns the last call's boxes from one NMS of its whole window, or None if these are other predictions."""
        if self._last:
            window, row = self._last
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return window.suppressed(row, predictions, settings, suppress, is_untouched)
        return None

    def _start_over(self) -> None:
        self._drop(len(self._windows))
        self._replay: Replay | None = None
        self._whole_batch: Any = None
        self._plain_calls = 0
        self._state = None  # Its copy of the weights goes before the next is made.
        self._state = ModelState(self._model)

    def _plan(self, image: torch.Tensor, outputs: Any) -> None:
        """Stays clear of a full GPU, where cuDNN would turn to algorithms that give other bits."""
        output_bytes = sum(leaf.nbytes for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor))
        room_bytes = free_bytes(image.device) / 4
        first_layer_bytes = image.nbytes / 3 * len(next(self._model.parameters()))
        self._graph_numbers = room_bytes / (4 * output_bytes + first_layer_bytes) * image.numel()
        # Two windows are alive, and each holds its results up to three times.
        self._window_numbers = room_bytes / (6 * (output_bytes + image.nbytes)) * image.numel()
        width = power_of_two(min(self._graph_numbers, self._window_numbers) / image[0].numel(), WIDTH)
        self._replay, self._whole_batch = Replay(self._model, width=width), Replay(_WholeBatch(self._model), width=1)
        self._stream = self._stream or (torch.cuda.Stream(image.device) if image.is_cuda else None)

    def _size_for(self, shape: torch.Size) -> int:
        return power_of_two(self._window_numbers / shape.numel(), MAX_FRAMES)

    def _window_at(self, place: Place, image: torch.Tensor) -> Window | None:
        self._drop(next((index for index, each in enumerate(self._windows) if each.has(place)), len(self._windows)))
        if not self._windows:
            self._start(place, image)
        return self._windows[0] if self._windows else None

    def _drop(self, count: int) -> None:
        """Drops the oldest windows. If the loop used few of their frames, the work ahead rests longer each time."""
        for window in self._windows[:count]:
            if 4 * len(window.taken) < len(window.rows):
                self._rest_calls = self._next_rest_calls
                self._next_rest_calls = min(2 * self._next_rest_calls, LONGEST_REST_CALLS)
            else:
                self._next_rest_calls = FIRST_REST_CALLS
        del self._windows[:count]

    def _start(self, first: Place, like: torch.Tensor) -> None:
        assert self._replay
        assert self._state
        size = min(self._size_for(first.frames.shape), first.frames.count - first.row)
        if self._rest_calls or size < 2 or (like.is_cuda and self._replay.reason):
            return
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(like.device))
        try:
            with torch.cuda.stream(self._stream):
                self._windows.append(Window(first, size, like, self._replay))
        except torch.cuda.OutOfMemoryError:
            self._window_numbers /= 2
        except Exception:  # The loop meets the error again at its own frame, if it gets there.
            self._rest_calls = 2 * MAX_FRAMES
        self._state.accept_own_changes()

    def _alone(self, run: Callable[[], Any]) -> Any:
        assert self._state
        if self._stream:  # The two streams share the head's grids.
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        outputs = run()
        self._state.accept_own_changes()
        return outputs
