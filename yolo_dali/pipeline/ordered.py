"""The one queue: jobs run side by side within a memory budget, and their events come out in order."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from yolo_dali.decoders.events import Event, Failed, Rendered
from yolo_dali.runtime.threads import Stopped, ThreadGroup

MAX_ENTRIES = 96  # Each may hold an open file.
MAX_RESULT_BYTES = 2**30

Events = Generator[Event, None, None]


class Job(NamedTuple):
    """Work on one file. It needs `working_bytes` to run, and pauses while `result_bytes` of its frames wait."""

    file: int
    work: Callable[[], Events]
    working_bytes: int = 0
    result_bytes: int = 0
    concurrency: int = 1
    reads_on: bool = False  # It goes on demuxing itself, so the next step can be made only after it.


Step = Job | list[Event]  # The events are of one file, and need no work.


@dataclass(eq=False, slots=True)
class _Entry:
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

    def __init__(self, group: ThreadGroup, budget_bytes: int) -> None:
        self.group, self.budget_bytes = group, budget_bytes
        self.total_bytes = 0  # It counts all the frames so far.
        self._entries: deque[_Entry] = deque()
        self._unstarted: deque[_Entry] = deque()
        self._reserved_bytes = self._running = self._unread = self._workers = 0
        self._replaced_file, self._is_complete = -1, False
        self._news, self._room, self._turn, self._vacancy = (group.condition() for _ in range(4))

    def start(self, steps: Generator[Step, None, None]) -> None:
        self.group.serve("demuxing", self._submit_all, steps)

    def _submit_all(self, steps: Generator[Step, None, None]) -> None:
        try:
            with contextlib.closing(steps):
                for step in steps:
                    if not isinstance(step, Job):
                        self.post(*step)
                    elif step.reads_on:
                        self.submit(step)()
                    else:
                        self.submit(step)
        except Exception as error:
            self.complete(error)
        else:
            self.complete()

    def submit(self, job: Job) -> Callable[[], None]:
        """Waits until few jobs are still to start. Returns a function that waits for this one to end."""
        entry = _Entry(
            job.file, job._replace(result_bytes=min(job.result_bytes, self.budget_bytes // 2, MAX_RESULT_BYTES))
        )
        with self.group.lock:
            needs_worker = self._workers < min(job.concurrency, self._running + len(self._unstarted) + 1)
        if needs_worker:  # First, so that one that cannot start leaves no job to be waited for.
            self.group.serve("decoding", self._serve)
            self._workers += 1
        with self.group.lock:
            self._add(entry, lambda: len(self._unstarted) < job.concurrency)

        def wait() -> None:
            # Even after a stop: the job may be using what the caller is about to close.
            with self.group.lock:
                self._vacancy.wait_for(lambda: entry.is_complete or (self.group.stopped and not entry.has_started))

        return wait

    def post(self, first: Event, *others: Event) -> None:
        """Queues events of one file that need no work."""
        with self.group.lock:
            self._add(_Entry(first.file, events=deque([first, *others]), is_complete=True), lambda: True)

    def complete(self, error: BaseException | None = None) -> None:
        """Says that nothing more will be submitted. An error takes its turn like any event."""
        with self.group.lock:
            if error:
                self._entries.append(_Entry(-1, events=deque([Failed(-1, error)]), is_complete=True))
            self._is_complete = True
            self._news.notify()

    def is_replaced(self, file: int) -> bool:
        return file <= self._replaced_file

    def replace(self, job: Job) -> None:
        """Puts the job in the place of all that is, or will be, queued for the file that is being read."""
        with self.group.lock:
            self._replaced_file = job.file
            while self._entries and self._entries[0].file == job.file:
                self._drop_first()
            self._entries.appendleft(entry := _Entry(job.file, job))
            self._start(entry, job)
            self._room.notify_all()
        self.group.serve("fallback decoding", self._run, entry, job)

    def take(self, wait: bool = True) -> Event | None:
        """Returns None at the end, or if nothing is ready and it may not wait."""
        with self.group.lock:
            while True:
                self.group.wait(self._news, lambda: not wait or self._has_news())
                if not (self._entries and self._has_news()):
                    return None
                entry = self._entries[0]
                event = entry.events.popleft() if entry.events else None
                if isinstance(event, Rendered):
                    entry.waiting_bytes -= event.nbytes
                    self._room.notify_all()
                if entry.is_complete and not entry.events:
                    self._drop_first()
                if event:
                    return event

    def discard(self) -> None:
        """Frees what was never taken. Call it once the group has stopped."""
        with self.group.lock:
            for entry in self._entries:
                entry.events.clear()
            self._entries.clear()
            self._unstarted.clear()

    def _add(self, entry: _Entry, has_room: Callable[[], bool]) -> None:
        self.group.wait(self._vacancy, lambda: len(self._entries) < MAX_ENTRIES and has_room())
        if self.is_replaced(entry.file):
            entry.is_complete = True
            return
        self._entries.append(entry)
        if entry.job:
            self._unstarted.append(entry)
            self._turn.notify()
        elif len(self._entries) == 1:
            self._news.notify()

    def _has_news(self) -> bool:
        return bool(self._entries[0].events) or self._entries[0].is_complete if self._entries else self._is_complete

    def _drop_first(self) -> None:
        entry = self._entries.popleft()
        entry.events.clear()
        if entry.job and entry.has_started:
            self._reserved_bytes -= entry.job.result_bytes
            self._unread -= 1
        elif entry.job:
            self._unstarted.remove(entry)
            entry.is_complete = True
        entry.job = None
        self._turn.notify()
        self._vacancy.notify()

    def _may_start(self) -> bool:
        if not (self._unstarted and (job := self._unstarted[0].job)):
            return False
        # Jobs tend to end together. While those are read, enough must start to fill the engines.
        has_turn = self._running < job.concurrency and self._unread <= job.concurrency * 3 // 2
        fits = self._reserved_bytes + job.working_bytes + job.result_bytes <= self.budget_bytes
        return not self._unread or (has_turn and fits)

    def _start(self, entry: _Entry, job: Job) -> None:
        entry.has_started = True
        self._reserved_bytes += job.working_bytes + job.result_bytes
        self._running += 1
        self._unread += 1

    def _serve(self) -> None:
        while True:
            with self.group.lock:
                self.group.wait(self._turn, self._may_start)
                entry = self._unstarted.popleft()
                assert entry.job
                self._start(entry, job := entry.job)
                self._vacancy.notify()
                if self._may_start():
                    self._turn.notify()
            self._run(entry, job)
            del entry, job

    def _run(self, entry: _Entry, job: Job) -> None:
        try:
            with contextlib.closing(job.work()) as events:
                while (event := next(events, None)) and self._put(entry, event):
                    del event  # Its frames are not ours to keep while the next are decoded.
        except Stopped:
            raise
        except BaseException as error:
            self._put(entry, Failed(job.file, error))
        finally:
            with self.group.lock:
                entry.is_complete = True
                self._reserved_bytes -= job.working_bytes
                self._running -= 1
                self._tell_reader(entry)
                self._turn.notify()
                self._vacancy.notify()

    def _put(self, entry: _Entry, event: Event) -> bool:
        """Returns once there is room for more, and says whether more is wanted."""
        with self.group.lock:
            if entry.job:
                entry.events.append(event)
                if isinstance(event, Rendered):
                    entry.waiting_bytes += event.nbytes
                    self.total_bytes += event.nbytes
                self._tell_reader(entry)
            self.group.wait(self._room, lambda: not entry.job or entry.waiting_bytes <= entry.job.result_bytes)
            return bool(entry.job)

    def _tell_reader(self, entry: _Entry) -> None:
        if self._entries and self._entries[0] is entry:
            self._news.notify()
