"""Background threads that stop together, take turns promptly, and behave at exit and across a fork."""

from __future__ import annotations

import atexit
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import nvidia.dali  # noqa: F401  Its exit handler must be registered first, so that it runs after ours.

from yolo_dali.runtime.forks import Origin, WhileNeeded

T = TypeVar("T")

_groups: weakref.WeakSet[ThreadGroup] = weakref.WeakSet()
SHORT_SECONDS = 0.0001


class Stopped(BaseException):
    """Unwinds a thread whose group was stopped. No handler of failures should catch it."""


def start_daemon(job: str, work: Callable[..., T], *arguments: Any) -> tuple[threading.Thread, Future[T]]:
    """Starts a thread that is named by its job, for stack dumps. Its result is None if it was stopped."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(*arguments))
        except Stopped:
            outcome.set_result(None)  # Storing the exception would tie its frames' files into a cycle.
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, name=f"yolo_dali {job}", daemon=True)).start()
    return thread, outcome


class ThreadGroup:
    """Daemon threads that share one lock and one stop signal.

    A group `within` another can be stopped alone. The outer one lends it its lock, stops it too, and joins its threads.
    """

    def __init__(self, within: ThreadGroup | None = None) -> None:
        self._within, self._stopped = within, False
        self.failure: BaseException | None = None  # What stopped it, if that was a thread that nobody waits for.
        # Re-entrant, because the garbage collector may call `stop` on a thread that holds it.
        self.lock: threading.RLock = within.lock if within else threading.RLock()
        self._starting = threading.RLock()
        self._conditions: list[threading.Condition] = within._conditions if within else []
        self._threads: list[threading.Thread] = []
        self._origin = Origin()
        self._sleepers: threading.Condition = within._sleepers if within else self.condition()
        if not within:
            _groups.add(self)

    @property
    def stopped(self) -> bool:
        return self._stopped or (self._within is not None and self._within.stopped)

    def condition(self) -> threading.Condition:
        self._conditions.append(threading.Condition(self.lock))
        return self._conditions[-1]

    def spawn(self, job: str, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Starts a thread, which `close` joins."""
        owner = self._within or self
        with owner._starting:  # Not the shared lock: a start takes long enough to hold up all the others.
            self.check()
            thread, outcome = start_daemon(job, work, *arguments)
            owner._threads = [*filter(threading.Thread.is_alive, owner._threads), thread]
        return outcome

    def serve(self, job: str, work: Callable[..., object], *arguments: Any) -> None:
        """Starts a thread whose result nobody asks for. If it fails, the group stops."""
        self.spawn(job, work, *arguments).add_done_callback((self._within or self)._stop_if_failed)

    def _stop_if_failed(self, outcome: Future[Any]) -> None:
        if failure := outcome.exception():
            self.failure = self.failure or failure
            self.stop()

    def raise_failure(self) -> None:
        """Raises the exception that stopped the group, if there was one, and only once."""
        if failure := self.failure:
            self.failure = None
            raise failure

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    def wait(self, condition: threading.Condition, ready: Callable[[], object], seconds: float | None = None) -> None:
        """Waits until `ready` or out of time, and raises if the group is stopped. The caller must hold the lock."""
        condition.wait_for(lambda: self.stopped or ready(), seconds)
        self.check()

    def sleep(self, seconds: float | None) -> None:
        with self.lock:
            self.wait(self._sleepers, lambda: False, seconds)

    def stop(self) -> None:
        if self._origin.inherited:
            return
        with self.lock:
            self._stopped = True
            for condition in self._conditions:
                condition.notify_all()

    def stop_with(self, owner: object) -> None:
        """Stops when the owner is collected. The threads must not refer to it."""
        self._watch = weakref.ref(owner, lambda _: self.stop())

    def close(self, patience_seconds: float | None = None) -> None:
        """Stops the threads and waits for them. Any that outlast the patience are joined at exit."""
        if self._origin.inherited:
            return
        self.stop()
        deadline = None if patience_seconds is None else time.monotonic() + patience_seconds
        with self._starting:
            threads = self._threads
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))


@atexit.register
def _close_all() -> None:
    """Joins all our threads. One that returned from native code during Python's shutdown would abort the process."""
    groups = list(_groups)
    for group in groups:
        group.stop()
    for group in groups:
        group.close()


@WhileNeeded
def promptly() -> Iterator[None]:
    """Shortens the interpreter's switch interval while threads feed the GPU.

    They take the interpreter lock some thirty times for each run, for microseconds each. A consumer that is busy in
    Python would make them wait 5 ms every time, and the engines would run dry.
    """
    earlier_seconds = sys.getswitchinterval()
    sys.setswitchinterval(min(earlier_seconds, SHORT_SECONDS))
    yield
    if math.isclose(sys.getswitchinterval(), SHORT_SECONDS):  # An interval that the program has set since stays.
        sys.setswitchinterval(earlier_seconds)


def made_promptly(items: Iterable[T]) -> Iterator[T]:
    """Shortens the interval only while an item is made, so a loader that waits for its consumer changes nothing."""
    upcoming, next_promptly = iter(items), promptly()(next)
    return iter(lambda: next_promptly(upcoming, None), None)
