"""Runs jobs one after another on the caller's thread, for a request so small that starting others would cost more."""

from __future__ import annotations

from collections.abc import Generator

from yolo_dali.decoders.events import Event
from yolo_dali.pipeline.ordered import Events, Job, Step


class InTurn:
    """Stands in for an `OrderedQueue`, and does each job when its events are asked for."""

    total_bytes = 0

    def __init__(self) -> None:
        self._steps: Generator[Step, None, None]
        self._events: Events = _events_of([])
        self._replaced_file = -1

    def start(self, steps: Generator[Step, None, None]) -> None:
        self._steps = steps

    def is_replaced(self, file: int) -> bool:
        return file <= self._replaced_file

    def replace(self, job: Job) -> None:
        self._events.close()
        self._replaced_file, self._events = job.file, job.work()

    def take(self, wait: bool = True) -> Event | None:
        while wait:
            if event := next(self._events, None):
                return event
            if (step := next(self._steps, None)) is None:
                break
            if not self.is_replaced(step.file if isinstance(step, Job) else step[0].file):
                self._events = step.work() if isinstance(step, Job) else _events_of(step)
        return None

    def stop(self) -> None:
        """There is no thread to stop."""

    def close(self) -> None:
        self._events.close()
        self._steps.close()


def _events_of(events: list[Event]) -> Events:
    yield from events
