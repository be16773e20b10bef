"""One pass of a `LoadImages`, which belongs to the iterator that began it."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

from yolo_dali.decoders.events import Decoder, Event, Problem, Rendered, Routed
from yolo_dali.loaders.capture import Capture, rest_of
from yolo_dali.pipeline.finish import Finisher, Outputs
from yolo_dali.pipeline.images import Image
from yolo_dali.pipeline.reading import Reading
from yolo_dali.pipeline.videos import Video
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.forks import Origin, leak_at_fork

TAKEN = "the caller has moved or changed `cap`"
CACHE_WORTH_RELEASING_BYTES = 256 * 2**20

T = TypeVar("T")


class Pass:
    """Reads files once. The caller is working through `run`, and has had `used` of its frames."""

    def __init__(
        self, items: Sequence[Image | Video], outputs: Outputs, placement: Placement, budget_bytes: int | None
    ) -> None:
        self.run: Rendered | None = None
        self.used = 0
        self.is_over = self.is_superseded = self._is_closed = False
        self.placement, self.origin = placement, Origin()
        self._items, self._budget_bytes, self._finisher = items, budget_bytes, Finisher(outputs, placement.card)
        self._taken: Iterator[Event] | None = None
        self._busy = threading.RLock()  # Lets another thread call close().
        self.reading = Reading(items, self._finisher, placement, budget_bytes)
        leak_at_fork(self)

    def check(self) -> None:
        self.origin.refuse_if_inherited()
        if self.is_superseded:
            raise RuntimeError("this iterator is spent, because a later iter() or batches() has restarted its loader")

    def next_event(self) -> Event | None:
        """Returns the next event. Any error but Ctrl-C ends the pass, and releases all that it holds."""
        self.check()
        with self._closing_at_errors(but=KeyboardInterrupt), self._busy:
            if self.is_over:
                return None
            if self._taken is not None:
                if event := next(self._taken, None):
                    return event
                self._taken = None
                self.reading = Reading(self._items, self._finisher, self.placement, self._budget_bytes)
            if (event := self.reading.next_event()) is None:
                self.is_over = True
                self.reading.stop()
                self._finisher.renderer.host_pipelines.release()
            return event

    def closed_at_error(self, items: Iterator[T]) -> Iterator[T]:
        """Closes the pass at any error from `items`, since a generator cannot go on after one."""
        with self._closing_at_errors(but=GeneratorExit):
            yield from map(self._checked, items)  # A loop's variable would keep a dropped batch in memory.

    @contextlib.contextmanager
    def _closing_at_errors(self, but: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, but):
                self.close()
            raise

    def _checked(self, item: T) -> T:
        self.check()
        return item

    def follow(self, capture: Capture, last_seconds: float | None) -> None:
        """Reads the rest of the current video from a capture that the caller has moved."""
        with self._busy:
            if self._taken is None and not self.is_over:
                self.reading.close()
                video, *self._items = (item for item in self._items if item[0] >= capture.file)
                assert isinstance(video, Video)
                self._taken, self.run = _read_taken(capture, video, last_seconds, self._finisher), None

    def close(self) -> None:
        if self.origin.inherited:
            return
        self.is_over = True
        self.reading.stop()
        with self._busy:
            was_closed, self._is_closed = self._is_closed, True
            self.reading.close()
            self._finisher.close()
            self.run = self._taken = None
            # Giving memory back makes the whole card wait, which a small pass does not justify.
            is_large = self.reading.queue.total_bytes > CACHE_WORTH_RELEASING_BYTES
            if self.placement.card and not was_closed and is_large:
                self.placement.card.release_cache()


def _read_taken(capture: Capture, video: Video, last_seconds: float | None, finisher: Finisher) -> Iterator[Event]:
    is_announced = False
    for frame in rest_of(capture, video.sampling, last_seconds):
        if isinstance(frame, Problem):
            yield frame
            continue
        if not is_announced:
            is_announced = True
            yield Routed(frame.file, Decoder("opencv", TAKEN, frame.positions[0].number))
        (run,) = finisher.finish([frame])
        finisher.start_arrays(run)
        yield run
