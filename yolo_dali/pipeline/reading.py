"""One pass over some files: routes them to their jobs ahead of the caller, and hands the events over in order."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from yolo_dali.decoders.events import Event, Failed, NearEnd, Refused, Rendered
from yolo_dali.device import captures
from yolo_dali.device.card import Card
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.images import ImageJobs
from yolo_dali.pipeline.ordered import OrderedQueue, Step
from yolo_dali.pipeline.videos import Video, VideoJobs
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.limits import available_bytes
from yolo_dali.runtime.threads import Stopped, ThreadGroup
from yolo_dali.video.file import VideoFile
from yolo_dali.video.sampling import Position


class Reading:
    """Reads each `Image` and `Video` ahead on threads, which stop when it is closed or dropped.

    Any thread may call `stop`, and only one at a time may call the other methods.
    """

    def __init__(
        self, items: Sequence[Any], finisher: Finisher, placement: Placement, budget_bytes: int | None
    ) -> None:
        self._finisher, self._ahead = finisher, deque[Event]()
        self._last_frames: dict[int, Position] = {}  # Only the file that is being read has one.
        self._reopened_at: tuple[int, Position | None] | None = None
        self._group, is_lone_image = ThreadGroup(), len(items) == 1 and not isinstance(items[0], Video)
        budget_bytes = 0 if is_lone_image else budget_bytes or default_budget(placement.card)
        self.queue, images = OrderedQueue(self._group, budget_bytes), ImageJobs(placement, finisher, budget_bytes)
        self._videos = VideoJobs(placement, finisher, budget_bytes, self.queue.is_replaced, self._group)
        # The caller's thread reads a lone image sooner than others could start.
        self._lone = next(images.jobs(items)).work() if is_lone_image else None
        if self._lone:
            return
        self._group.stop_with(self)
        may_start_decoders = bool(placement.card) and any(isinstance(item, Video) for item in items)
        self._group.serve("clean-up", _tidy_up, self.queue, may_start_decoders)
        try:
            self.queue.start(_steps(images, self._videos, items))
        except BaseException:
            self._group.close()
            raise

    @property
    def next_runs(self) -> list[Rendered]:
        """The run whose download has begun while the caller works through the one before, if there is such a run."""
        return [event for event in list(self._ahead) if isinstance(event, Rendered)]

    def next_event(self) -> Event | None:
        """Waits for the next event. Returns None at the end, and after a stop."""
        try:
            while True:
                if not self._ahead and not self._fetch(wait=True):
                    return None
                if not isinstance(event := self._ahead.popleft(), NearEnd):
                    break
                self._reopen_if_grown(event.video)
            if isinstance(event, Rendered) and event.arrays:
                self._finisher.wait_for_arrays()
                self._prefetch()
        except Stopped:
            self._group.raise_failure()
            return None
        if isinstance(event, Failed):
            raise event.error
        return event

    def stop(self) -> None:
        self._group.stop()

    def close(self) -> None:
        self._group.close()
        self._ahead.clear()
        self._lone = None

    def _prefetch(self) -> None:
        """Starts the next run's download, while the caller works through this one. An error waits for its turn."""
        try:
            while self._fetch(wait=False) and not isinstance(self._ahead[-1], (Rendered, NearEnd)):
                pass
        except Exception as error:
            self._ahead.append(Failed(-1, error))

    def _fetch(self, wait: bool) -> bool:
        while isinstance(event := next(self._lone, None) if self._lone else self.queue.take(wait), Refused):
            if not self._reopen_if_grown(event.video):
                last = self._last_frames.get(event.file)
                self.queue.replace(self._videos.takeover(event, last.number + 1 if last else 0))
        if isinstance(event, Rendered):
            self._last_frames = {event.file: event.positions[-1]}
            self._finisher.start_arrays(event)
        if event:
            self._ahead.append(event)
        return bool(event)

    def _reopen_if_grown(self, video: VideoFile) -> bool:
        """Reads on in a grown file, but not twice without a new frame, since a file may grow by sound alone."""
        place = video.index, self._last_frames.get(video.index)
        if place == self._reopened_at or not video.has_grown():
            return False
        self._reopened_at = place
        self.queue.replace(self._videos.continuation(video, place[1]))
        return True


def default_budget(card: Card | None) -> int:
    return int(min(available_bytes(), card.free_bytes() if card else math.inf)) // 4


def _steps(images: ImageJobs, videos: VideoJobs, items: Sequence[Any]) -> Generator[Step, None, None]:
    for kind, alike in itertools.groupby(items, type):
        yield from (videos.steps if kind is Video else images.jobs)(list(alike))


def _tidy_up(queue: OrderedQueue, may_start_decoders: bool) -> None:
    """Lasts as long as the pass, since one that is dropped is never closed."""
    try:
        with captures.watching() if may_start_decoders else contextlib.nullcontext():
            queue.group.sleep(None)
    finally:
        queue.discard()
