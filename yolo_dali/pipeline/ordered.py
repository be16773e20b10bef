"""Runs decoding tasks side by side within a memory budget, and hands their events over in order."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from yolo_dali.events import Decoded, Event
from yolo_dali.threads import Crew

MAX_BATCH_BYTES = 192 * 2**20
MAX_WAITING_TASKS = 96  # Each may hold an open file.


class Budget(NamedTuple):
    """How the bytes of look-ahead are shared out."""

    total: int

    @property
    def pictures(self) -> int:
        """Decoded pictures that wait their turn."""
        return self.total // 2

    @property
    def tasks(self) -> int:
        """Decoders, and the compressed data that they are given."""
        return self.total // 4

    @property
    def batch(self) -> int:
        """The last quarter is the pipeline's, which holds up to sixteen buffers of this size."""
        return min(self.total // 64, MAX_BATCH_BYTES)


class Task:
    """The handle through which one piece of work reports."""

    def __init__(self, schedule: Schedule, decodes: bool) -> None:
        self.events: deque[Event] = deque()
        self.decodes = decodes
        self.running = decodes
        self.reserved_bytes = 0
        self.crew = schedule.crew
        self._schedule = schedule

    def reserve(self, nbytes: int, max_ahead: int | None = None) -> None:
        """Waits for room for the next pictures. `max_ahead` also limits the events that wait."""
        self._schedule.reserve(self, nbytes, max_ahead)

    def emit(self, *events: Event) -> None:
        self._schedule.emit(self, events)


class Schedule:
    """Tasks start in order, and the oldest may always add to an empty queue, so it cannot deadlock."""

    def __init__(self, crew: Crew, budget: Budget) -> None:
        self.crew, self.budget = crew, budget
        self.peak_bytes = 0
        self._tasks: deque[Task] = deque()
        self._picture_bytes = self._task_bytes = self._running = self._unread = 0
        self._complete = False
        self._failure: Exception | None = None
        self._news, self._room, self._vacancy = crew.condition(), crew.condition(), crew.condition()

    def submit(self, work: Callable[[Task], None], nbytes: int, concurrency: int) -> Callable[[], None]:
        """Starts work that needs `nbytes` while it runs, once fewer than `concurrency` tasks run."""

        def may_start() -> bool:
            fits = self._running < concurrency and self._task_bytes + nbytes <= self.budget.tasks
            return (fits or not self._running) and self._unread < 2 * concurrency

        with self.crew.lock:
            self.crew.wait(self._vacancy, may_start)
            task = Task(self, decodes=True)
            self._tasks.append(task)
            self._running += 1
            self._unread += 1
            self._task_bytes += nbytes
        return self.crew.spawn(self._run, work, task, nbytes)

    def post(self, *events: Event) -> None:
        """Queues events that need no work, behind all that was submitted."""
        with self.crew.lock:
            self.crew.wait(self._vacancy, lambda: len(self._tasks) < MAX_WAITING_TASKS)
            self._tasks.append(Task(self, decodes=False))
            self.emit(self._tasks[-1], events)

    def complete(self, failure: Exception | None = None) -> None:
        """Nothing more will be submitted. `take` raises the failure, if there is one."""
        with self.crew.lock:
            self._complete = True
            self._failure = self._failure or failure
            self._news.notify()

    def take(self, max_pictures: int, max_bytes: int, linger_seconds: float) -> list[Event]:
        """Returns the next events, or none at the end. It lingers to fill a batch that has begun."""
        events: list[Event] = []
        pictures = nbytes = 0
        deadline = None
        with self.crew.lock:
            while pictures < max_pictures and (not pictures or nbytes < max_bytes):
                if not self._has_news():
                    self._room.notify_all()
                    self.crew.wait(self._news, self._has_news, deadline and deadline - time.monotonic())
                if self._failure:
                    raise self._failure
                if not self._tasks or not self._has_news():
                    break
                if not self._tasks[0].events:
                    self._unread -= self._tasks.popleft().decodes
                    self._vacancy.notify()
                    continue
                events.append(event := self._tasks[0].events.popleft())
                deadline = deadline or time.monotonic() + linger_seconds
                if isinstance(event, Decoded):
                    pictures += 1
                    nbytes += event.picture.format.nbytes
                    self._picture_bytes -= event.picture.format.nbytes
            self._room.notify_all()
        return events

    def discard(self) -> None:
        """Frees what was decoded but never taken. Call it once the crew has stopped."""
        with self.crew.lock:
            for task in self._tasks:
                task.events.clear()
            self._tasks.clear()

    def reserve(self, task: Task, nbytes: int, max_ahead: int | None) -> None:
        def has_room() -> bool:
            if max_ahead and len(task.events) >= max_ahead:
                return False
            is_awaited = task is self._tasks[0] and not task.events
            return is_awaited or self._picture_bytes + nbytes <= self.budget.pictures

        with self.crew.lock:
            self._release(task)
            self.crew.wait(self._room, has_room)
            task.reserved_bytes = nbytes
            self._picture_bytes += nbytes

    def emit(self, task: Task, events: tuple[Event, ...]) -> None:
        with self.crew.lock:
            self.crew.check()
            self._release(task)
            self._picture_bytes += sum(e.picture.format.nbytes for e in events if isinstance(e, Decoded))
            self.peak_bytes = max(self.peak_bytes, self._picture_bytes)
            task.events.extend(events)
            if task is self._tasks[0]:
                self._news.notify()

    def _release(self, task: Task) -> None:
        self._picture_bytes -= task.reserved_bytes
        task.reserved_bytes = 0

    def _has_news(self) -> bool:
        if self._failure or not self._tasks:
            return self._complete
        return bool(self._tasks[0].events) or not self._tasks[0].running

    def _run(self, work: Callable[[Task], None], task: Task, nbytes: int) -> None:
        try:
            work(task)
        except Exception as error:
            self.complete(error)
        finally:
            with self.crew.lock:
                self._release(task)
                task.running = False
                self._running -= 1
                self._task_bytes -= nbytes
                self._news.notify()
                self._vacancy.notify()
