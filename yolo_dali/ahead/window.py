"""The model's results for some frames that the loop has yet to reach."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from yolo_dali.loaders.batch import scaled

MAX_SETTINGS = 4  # A tracker asks for two. A threshold that changes with each frame must not fill the memory.


@dataclass(eq=False)
class Upcoming:
    """The letterboxes of frames that follow each other and have one shape. Each part is uint8 (N, 3, H, W)."""

    parts: Sequence[torch.Tensor]
    following: Upcoming | None = None

    def __post_init__(self) -> None:
        self.count, self.shape = sum(map(len, self.parts)), self.parts[0].shape[1:]


class Place(NamedTuple):
    """Where a frame is among those that are known."""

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
