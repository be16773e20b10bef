"""One pass over the files: decodes and renders them ahead of the consumer."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from yolo_dali.device.card import CARD_FAILURES, Card, cause_of
from yolo_dali.events import Decoded, Ended, Event, Position
from yolo_dali.forks import leak_at_fork
from yolo_dali.image.opencv import ImageFile
from yolo_dali.loaders.frame import Frame
from yolo_dali.pipeline.ordered import Budget, Schedule
from yolo_dali.pipeline.renderer import Renderer
from yolo_dali.pipeline.videos import Planner, Video
from yolo_dali.render.geometry import Fit, Geometry
from yolo_dali.threads import Crew, Stopped

MAX_BATCH_PICTURES = 64
MAX_BATCH_ARRAYS = 24  # Their originals take pinned memory.
HOST_BATCH_BYTES_PER_CORE = 5 * 2**20  # Beyond this, page faults cost more than batching saves.
BATCHES_AHEAD = 2
LINGER_SECONDS = 0.05
CACHE_WORTH_RELEASING_BYTES = 256 * 2**20


@dataclass(slots=True)
class Rendered(Event):
    number: int
    seconds: float
    position: Position
    geometry: Geometry
    image: Any
    original: Any


class Wants(NamedTuple):
    """What to make of each picture."""

    fit: Fit
    letterbox: bool
    arrays: bool


class ReadAhead:
    """`card` holds the results. `decode_on` is the card that decodes, or the reason why none does."""

    def __init__(
        self,
        images: Sequence[ImageFile],
        videos: Sequence[Video],
        wants: Wants,
        budget: Budget,
        card: Card | None,
        decode_on: Card | str,
    ) -> None:
        self.crew = Crew()
        self._wants, self._budget, self._card = wants, budget, card
        self._batches: deque[list[Event] | Exception] = deque()
        self._current: deque[Event] = deque()
        self._done = False
        self.peak_bytes = 0
        self._change = self.crew.condition()
        letterbox_bytes = 3 * wants.fit.target_hw[0] * wants.fit.target_hw[1]
        most = MAX_BATCH_ARRAYS if wants.arrays else MAX_BATCH_PICTURES
        self._batch_size = max(min(budget.batch // letterbox_bytes, most), 1)
        self._batch_bytes = budget.batch // 2 if wants.arrays else budget.batch  # BGR takes twice what planes do.
        if card is None:
            self._batch_bytes = min(self._batch_bytes, HOST_BATCH_BYTES_PER_CORE * self.crew.cores.count)
        leak_at_fork(self)
        self.crew.spawn(self._run, images, videos, decode_on)

    def next_event(self) -> Event | None:
        """Waits for the next event. Returns None at the end, and after a stop."""
        while not self.crew.stopped:
            try:
                return self._current.popleft()  # Most events need no lock.
            except IndexError:
                pass
            if not self._refill():
                break
        return None

    def _refill(self) -> bool:
        """Waits for the next batch. Returns whether there was one."""
        with self.crew.lock:
            with contextlib.suppress(Stopped):
                self.crew.wait(self._change, lambda: self._batches or self._done)
            if self.crew.stopped or not self._batches:
                return False
            batch = self._batches.popleft()
            self._change.notify_all()
            if isinstance(batch, Exception):
                raise batch
            self._current.extend(batch)
            return True

    def _run(self, images: Sequence[ImageFile], videos: Sequence[Video], decode_on: Card | str) -> None:
        try:
            if failed := self._read(images, videos, decode_on):
                reason, lost = failed
                self._read(*_remaining(images, videos, lost), reason)
        except Exception as error:
            self._hand_over(error)
        finally:
            self._finish()

    def _read(
        self, images: Sequence[ImageFile], videos: Sequence[Video], decode_on: Card | str
    ) -> tuple[str, Decoded] | None:
        """Reads to the end. If the card's pipeline fails, returns why, and the first picture that was lost."""
        schedule = Schedule(self.crew.subcrew(), self._budget)
        planner, renderer = Planner(schedule, decode_on), Renderer(self._card, self._batch_size)
        try:
            schedule.crew.spawn(planner.run, images, videos)
            last_ended, linger_seconds = -1, 0.0  # The first picture does not wait for company.
            while taken := schedule.take(self._batch_size, self._batch_bytes, linger_seconds):
                events = []
                for event in taken:
                    if event.file > last_ended:
                        events.append(event)
                        last_ended = event.file if isinstance(event, Ended) else last_ended
                decoded = [event for event in events if isinstance(event, Decoded)]
                try:
                    (self.crew.cores.spread if any(e.picture.on_host for e in decoded) else self.crew.cores.huddle)()
                    rendered = iter(render(renderer, self._card, self._wants, decoded) if decoded else ())
                except CARD_FAILURES as failure:
                    if isinstance(decode_on, str):
                        raise
                    self._hand_over(events[: events.index(decoded[0])])
                    return cause_of(failure), decoded[0]
                self._hand_over([next(rendered) if isinstance(event, Decoded) else event for event in events])
                linger_seconds = LINGER_SECONDS if decoded else linger_seconds
            self._finish()  # The consumer need not wait for the decoders to close.
            return None
        finally:
            schedule.crew.close()
            schedule.discard()
            renderer.close()
            planner.close()
            self.peak_bytes = schedule.peak_bytes

    def _hand_over(self, batch: list[Event] | Exception) -> None:
        with self.crew.lock:
            self.crew.wait(self._change, lambda: len(self._batches) < BATCHES_AHEAD)
            self._batches.append(batch)
            self._change.notify_all()

    def _finish(self) -> None:
        with self.crew.lock:
            self._done = True
            self._change.notify_all()

    def close(self) -> None:
        if self.crew.inherited:
            return
        self.crew.close()
        with self.crew.lock:
            self._batches.clear()
            self._current.clear()
        # Giving memory back makes the whole card wait, which a small pass does not justify.
        if self._card and self.peak_bytes > CACHE_WORTH_RELEASING_BYTES:
            self._card.release_cache()


def render(renderer: Renderer, card: Card | None, wants: Wants, decoded: Sequence[Decoded]) -> list[Rendered]:
    fit, letterbox, arrays = wants
    pictures = [event.picture for event in decoded]
    geometries = [fit.place(picture.format.shown_hw) for picture in pictures]
    images: Sequence[Any] = [None] * len(pictures)
    if letterbox:
        images = (renderer.arrays if arrays else renderer.regions)(pictures, geometries)
    originals = renderer.originals(pictures) if arrays else [Frame(p, card) for p in pictures]
    return [
        Rendered(event.file, event.number, event.seconds, event.position, geometry, image, original)
        for event, geometry, image, original in zip(decoded, geometries, images, originals, strict=True)
    ]


def _remaining(
    images: Sequence[ImageFile], videos: Sequence[Video], lost: Decoded
) -> tuple[list[ImageFile], list[Video]]:
    later = [video for video in videos if video.file >= lost.file]
    if later and later[0].file == lost.file:
        later[0] = later[0]._replace(sampling=later[0].sampling.resumed_at(lost.number))
    return [image for image in images if image.file >= lost.file], later
