"""Ends a call into PyAV on our own condition.

PyAV's `timeout` starts anew with each packet, even those of a stream that began late, which never reach Python.
Its only other input is its clock. So while a camera is connected, PyAV has a clock that leaps for a thread of ours
that wants out, and tells every other thread the true time.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator

import av.container.core

from yolo_dali.runtime.forks import WhileNeeded

LEAP_SECONDS = 1e9


class _Clock(threading.local):
    monotonic: Callable[[], float] = staticmethod(time.monotonic)

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


_clock, _pyav = _Clock(), vars(av.container.core)


@WhileNeeded
def clock_lent() -> Iterator[None]:
    """Gives PyAV the clock that `interrupted_when` needs."""
    _pyav["time"] = _clock
    yield
    _pyav["time"] = time


@contextlib.contextmanager
def interrupted_when(wants_out: Callable[[], bool]) -> Iterator[None]:
    """Ends this thread's PyAV call once `wants_out` is true, which it must stay. The container needs a `timeout`."""
    leaps = itertools.count(1)
    _clock.monotonic = lambda: time.monotonic() + (LEAP_SECONDS * next(leaps) if wants_out() else 0)
    try:
        yield
    finally:
        _clock.monotonic = time.monotonic
