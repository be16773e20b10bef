"""The one queue: jobs run side by side within a memory budget, and their events come out in order."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from yolo_dali.decoders.events import Event, Failed, Rendered
from yolo_dali.runtime.threads import Crew, Stopped

MAX_PLACES = 96  # Each may hold an open file.
MAX_RESULT_BYTES = 2**30

Events = Generator[Event, None, None]


class Job(NamedTuple):
    """It needs `working_bytes` while it runs, and pauses while `result_bytes` of its frames wait."""

    file: int
    work: Callable[[], Events]
    working_bytes: int = 0
    result_bytes: int = 0
    concurrency: int = 1


@dataclass(eq=False, slots=True)
class _Place:
    file: int
    job: Job | None = None
    events: deque[Event] = field(default_factory=deque)
    waiting_bytes: int = 0
    has_started: bool = False
    is_complete: bool = False


class OrderedQueue:
    """Jobs start in order, each with all the memory that it may use, and the oldest always starts. So none can
    be held up by a later one.
    """

    def __init__(self, crew: Crew, budget_bytes: int) -> None:
        self.crew, self.budget_bytes = crew, budget_bytes
        self.total_bytes = 0  # Of all the frames so far.
        self._places: deque[_Place] = deque()
        self._unstarted: deque[_Place] = deque()
        self._reserved_bytes = self._running = self._unread = self._workers = 0
        self._replaced_file, self._is_complete = -1, False
        self._news, self._room, self._turn, self._vacancy = (crew.condition() for _ in range(4))

    def submit(self, job: Job) -> Callable[[], None]:
        """Waits until few jobs are still to start. Returns a function that waits for this one to end."""
        place = _Place(
            job.file, job._replace(result_bytes=min(job.result_bytes, self.budget_bytes // 2, MAX_RESULT_BYTES))
        )
        with self.crew.lock:
            needs_worker = self._workers < min(job.concurrency, self._running + len(self._unstarted) + 1)
        if needs_worker:  # First, so that one that cannot start leaves no job to be waited for.
            self.crew.serve(self._serve)
            self._workers += 1
        with self.crew.lock:
            self._add(place, lambda: len(self._unstarted) < job.concurrency)

        def wait() -> None:
            # Even after a stop: the job may be using what the caller is about to close.
            with self.crew.lock:
                self._vacancy.wait_for(lambda: place.is_complete or (self.crew.stopped and not place.has_started))

        return wait

    def post(self, first: Event, *others: Event) -> None:
        """Queues events of one file that need no work."""
        with self.crew.lock:
            self._add(_Place(first.file, events=deque([first, *others]), is_complete=True), lambda: True)

    def complete(self, error: BaseException | None = None) -> None:
        """Nothing more will be submitted. An error takes its turn like any event."""
        with self.crew.lock:
            if error:
                self._places.append(_Place(-1, events=deque([Failed(-1, error)]), is_complete=True))
            self._is_complete = True
            self._news.notify()

    def is_replaced(self, file: int) -> bool:
        return file <= self._replaced_file

    def replace(self, job: Job) -> None:
        """For the reader: the job takes the place of all that is, or will be, queued for the file being read."""
        with self.crew.lock:
            self._replaced_file = job.file
            while self._places and self._places[0].file == job.file:
                self._drop_first()
            self._places.appendleft(place := _Place(job.file, job))
            self._start(place, job)
            self._room.notify_all()
        self.crew.serve(self._run, place, job)

    def take(self, wait: bool = True) -> Event | None:
        """Returns None at the end, or if nothing is ready and it may not wait."""
        with self.crew.lock:
            while True:
                self.crew.wait(self._news, lambda: not wait or self._has_news())
                if not (self._places and self._has_news()):
                    return None
                place = self._places[0]
                event = place.events.popleft() if place.events else None
                if isinstance(event, Rendered):
                    place.waiting_bytes -= event.nbytes
                    self._room.notify_all()
                if place.is_complete and not place.events:
                    self._drop_first()
                if event:
                    return event

    def discard(self) -> None:
        """Frees what was never taken. Call it once the crew has stopped."""
        with self.crew.lock:
            for place in self._places:
                place.events.clear()
            self._places.clear()
            self._unstarted.clear()

    def _add(self, place: _Place, has_room: Callable[[], bool]) -> None:
        self.crew.wait(self._vacancy, lambda: len(self._places) < MAX_PLACES and has_room())
        if self.is_replaced(place.file):
            place.is_complete = True
            return
        self._places.append(place)
        if place.job:
            self._unstarted.append(place)
            self._turn.notify()
        elif len(self._places) == 1:
            self._news.notify()

    def _has_news(self) -> bool:
        return bool(self._places[0].events) or self._places[0].is_complete if self._places else self._is_complete

    def _drop_first(self) -> None:
        place = self._places.popleft()
        place.events.clear()
        if place.job and place.has_started:
            self._reserved_bytes -= place.job.result_bytes
            self._unread -= 1
        elif place.job:
            self._unstarted.remove(place)
            place.is_complete = True
        place.job = None
        self._turn.notify()
        self._vacancy.notify()

    def _may_start(self) -> bool:
        if not (self._unstarted and (job := self._unstarted[0].job)):
            return False
        # Jobs tend to end together. While those are read, enough must start to fill the engines.
        has_turn = self._running < job.concurrency and self._unread <= job.concurrency * 3 // 2
        fits = self._reserved_bytes + job.working_bytes + job.result_bytes <= self.budget_bytes
        return not self._unread or (has_turn and fits)

    def _start(self, place: _Place, job: Job) -> None:
        place.has_started = True
        self._reserved_bytes += job.working_bytes + job.result_bytes
        self._running += 1
        self._unread += 1

    def _serve(self) -> None:
        while True:
            with self.crew.lock:
                self.crew.wait(self._turn, self._may_start)
                place = self._unstarted.popleft()
                assert place.job
                self._start(place, job := place.job)
                self._vacancy.notify()
                if self._may_start():
                    self._turn.notify()
            self._run(place, job)
            del place, job

    def _run(self, place: _Place, job: Job) -> None:
        try:
            with contextlib.closing(job.work()) as events:
                while (event := next(events, None)) and self._put(place, event):
                    del event  # Its frames are not ours to keep while the next are decoded.
        except Stopped:
            raise
        except BaseException as error:
            self._put(place, Failed(job.file, error))
        finally:
            with self.crew.lock:
                place.is_complete = True
                self._reserved_bytes -= job.working_bytes
                self._running -= 1
                self._tell_reader(place)
                self._turn.notify()
                self._vacancy.notify()

    def _put(self, place: _Place, event: Event) -> bool:
        """Returns once there is room for more, and says whether more is wanted."""
        with self.crew.lock:
            if place.job:
                place.events.append(event)
                if isinstance(event, Rendered):
                    place.waiting_bytes += event.nbytes
                    self.total_bytes += event.nbytes
                self._tell_reader(place)
            self.crew.wait(self._room, lambda: not place.job or place.waiting_bytes <= place.job.result_bytes)
            return bool(place.job)

    def _tell_reader(self, place: _Place) -> None:
        if self._places and self._places[0] is place:
            self._news.notify()
