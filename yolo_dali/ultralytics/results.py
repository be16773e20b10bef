"""`Results` that know their frame, and whose `orig_img` is fetched when it is first read."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ultralytics.engine.results import Results

from yolo_dali.ahead.lookahead import Place
from yolo_dali.loaders.frame import Frame, LazyOriginal

BATCHES_IN_USE = 2  # The caller's loop still holds the last result while the next batch runs.


class Original(LazyOriginal):
    """One picture, shared by all results that are made from it. `motion` is an estimate that awaits its tracker."""

    def __init__(self, frame: Frame, nbytes: int, frame_number: int, timestamp: float) -> None:
        super().__init__(frame)
        self.nbytes, self.frame_number, self.timestamp = nbytes, frame_number, timestamp
        self.motion: Any = None


# It is told a camera's or a file's next frames, ahead of the loop.
Foresee = Callable[[int, str, Sequence[Original]], None]


class Originals(list[Original]):
    """Stands in for a batch's BGR arrays. `letterboxes()` gives uint8 RGB (N, 3, H, W), on the current stream."""

    def __init__(self, originals: Iterable[Original], letterboxes: Callable[[], torch.Tensor]) -> None:
        super().__init__(originals)
        self.letterboxes = letterboxes
        self.place: Place | None = None  # A lone frame has a place among those that may run ahead.


class Unfetched:
    """Moves the oldest originals that are still held to the host, so that keeping results cannot fill the card."""

    def __init__(self) -> None:
        self._batches: deque[tuple[list[weakref.ref[Original]], int]] = deque()
        self._nbytes = 0

    def add(self, originals: Sequence[Original], limit_bytes: int) -> None:
        nbytes = sum(original.nbytes for original in originals)
        self._batches.append((list(map(weakref.ref, originals)), nbytes))
        self._nbytes += nbytes
        while self._nbytes > limit_bytes and len(self._batches) > BATCHES_IN_USE:
            references, oldest_bytes = self._batches.popleft()
            self._nbytes -= oldest_bytes
            for reference in references:
                if original := reference():
                    original.fetch()


class LazyResults(Results):
    __doc__ = Results.__doc__  # Ultralytics shows it when an attribute is missing.

    @property
    def orig_img(self) -> np.ndarray:
        image = vars(self)["orig_img"]
        return image.fetch() if isinstance(image, Original) else image

    @orig_img.setter
    def orig_img(self, image: np.ndarray) -> None:
        self.__dict__["orig_img"] = image

    def new(self) -> Results:
        """Keeps a derived result lazy. Indexing, `cpu()` and their like all come through here."""
        plain = object.__new__(Results)
        vars(plain).update(vars(self))
        return made_lazy(plain.new(), self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickles and copies are plain `Results`, which load without this package."""
        return object.__new__, (Results,), vars(self) | {"orig_img": self.orig_img}


def made_lazy(result: Results, of: object) -> Results:
    """Makes the result lazy, with the number and time of `of`. An array from Ultralytics' own loader has none."""
    result.__class__ = LazyResults
    result.frame_number, result.timestamp = getattr(of, "frame_number", None), getattr(of, "timestamp", None)
    return result


@contextlib.contextmanager
def without_fetching(results: list[Results]) -> Iterator[None]:
    """Makes `orig_img` give its stand-in within the block, which may replace a result by one made from it."""
    before = list(results)
    for result in results:
        result.__class__ = Results
    try:
        yield
    finally:
        for result, source in zip(results, before, strict=True):
            made_lazy(result, source)
