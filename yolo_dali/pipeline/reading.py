"""One pass over some files: routes them to their jobs ahead of the caller, and hands the events over in order."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from yolo_dali.decoders.events import Event, Failed, Rendered
from yolo_dali.decoders.spare import SpareFrames
from yolo_dali.device import captures
from yolo_dali.device.card import Card
from yolo_dali.pipeline import fallback
from yolo_dali.pipeline.finish import Finisher
from yolo_dali.pipeline.images import Image, ImageJobs
from yolo_dali.pipeline.ordered import OrderedQueue
from yolo_dali.pipeline.videos import Video, VideoJobs
from yolo_dali.render.placement import Placement
from yolo_dali.runtime.limits import available_bytes
from yolo_dali.runtime.threads import Stopped, ThreadGroup


class Reading:
    """Its threads stop when it is closed or dropped. Any thread may `stop` it; the rest is for one at a time."""

    def __init__(
        self,
        items: Sequence[Image | Video],
        finisher: Finisher,
        placement: Placement,
        budget_bytes: int,
    ) -> None:
        self._group, self._finisher = ThreadGroup(), finisher
        self._queue = OrderedQueue(self._group, budget_bytes)
        self._videos = VideoJobs(placement, finisher, self._queue)
        self._ahead: deque[Event] = deque()
        self._last_frame = (-1, -1)  # Its file and its number.
        self._group.stop_with(self)
        self._group.serve(_route, ImageJobs(placement, finisher, budget_bytes), self._videos, items)

    @property
    def total_bytes(self) -> int:
        return self._queue.total_bytes

    def next_event(self) -> Event | None:
        """Waits for the next event. Returns None at the end, and after a stop."""
        try:
            if not self._ahead and not self._fetch(wait=True):
                return None
            event = self._ahead.popleft()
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

    def _prefetch(self) -> None:
        """The next run comes down while the caller works through this one. An error waits for its turn."""
        try:
            while self._fetch(wait=False) and not isinstance(self._ahead[-1], Rendered):
                pass
        except Exception as error:
            self._ahead.append(Failed(-1, error))

    def _fetch(self, wait: bool) -> bool:
        while isinstance(event := self._queue.take(wait), fallback.Refused):
            file, number = self._last_frame
            self._videos.take_over(event, number + 1 if file == event.file else 0)
        if isinstance(event, Rendered):
            self._last_frame = (event.file, event.positions[-1].number)
            if self._finisher.outputs.arrays:
                self._finisher.start_arrays(event)
        if event:
            self._ahead.append(event)
        return bool(event)


class LoneImage:
    """Stands in for a `Reading`, on the caller's thread. Starting others would take as long as the work."""

    total_bytes = 0

    def __init__(self, image: Image, finisher: Finisher, placement: Placement) -> None:
        self._finisher, self._events = finisher, ImageJobs(placement, finisher, 0).read([image])

    def next_event(self) -> Event | None:
        if isinstance(event := next(self._events, None), Rendered) and self._finisher.outputs.arrays:
            self._finisher.start_arrays(event)
            self._finisher.wait_for_arrays()
        return event

    def stop(self) -> None:
        """Nothing here waits for long."""

    def close(self) -> None:
        self._events.close()


def start_reading(
    items: Sequence[Image | Video], finisher: Finisher, placement: Placement, budget_bytes: int | None
) -> Reading | LoneImage:
    if len(items) == 1 and not isinstance(items[0], Video):
        return LoneImage(items[0], finisher, placement)
    return Reading(items, finisher, placement, budget_bytes or default_budget(placement.card))


def default_budget(card: Card | None) -> int:
    return int(min(available_bytes(), card.free_bytes() if card else math.inf)) // 4


def _route(image_jobs: ImageJobs, video_jobs: VideoJobs, items: Sequence[Any]) -> None:
    queue, watch = video_jobs.queue, contextlib.ExitStack()
    try:
        try:
            for kind, alike in itertools.groupby(items, type):
                if kind is not Video:
                    for job in image_jobs.jobs(list(alike)):
                        queue.submit(job)
                    continue
                if video_jobs.placement.card:
                    watch.enter_context(captures.watching())
                video_jobs.submit(list(alike))
        except Exception as error:
            queue.complete(error)
        else:
            queue.complete()
        queue.group.sleep(None)
    finally:
        # Here, since a reading that is dropped is never closed.
        watch.close()
        queue.discard()
        video_jobs.spare = SpareFrames()
