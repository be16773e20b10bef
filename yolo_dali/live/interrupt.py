"""Ends a call into PyAV on our own condition.

PyAV's `timeout` starts anew with each packet, even those of a stream that began late, which never reach Python.
Its only other input is its clock. So while a camera is connected, PyAV has a clock that leaps for a thread of ours
that wants out, and tells every other thread the true time.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator

import av.container.core

LEAP_SECONDS = 1e9


class _Clock(threading.local):
    monotonic: Callable[[], float] = staticmethod(time.monotonic)

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


_clock, _pyav = _Clock(), vars(av.container.core)
_borrowers: set[object] = set()
_lending = threading.Lock()


@contextlib.contextmanager
def clock_lent() -> Iterator[None]:
    """`interrupted_when` works within this. The last to leave gives PyAV its own clock back."""
    with _lending:
        _borrowers.add(borrower := object())
        _pyav["time"] = _clock
    try:
        yield
    finally:
        with _lending:
            _borrowers.discard(borrower)
            if not _borrowers:
                _pyav["time"] = time


@contextlib.contextmanager
def interrupted_when(wants_out: Callable[[], bool]) -> Iterator[None]:
    """Once `wants_out` is true, it must stay so. The container must have a `timeout`."""
    leaps = itertools.count(1)
    _clock.monotonic = lambda: time.monotonic() + (LEAP_SECONDS * next(leaps) if wants_out() else 0)
    try:
        yield
    finally:
        _clock.monotonic = time.monotonic


def _forget_borrowers() -> None:
    """A forked child has no cameras."""
    global _lending
    _lending = threading.Lock()
    if _borrowers:
        _borrowers.clear()
        _pyav["time"] = time


os.register_at_fork(after_in_child=_forget_borrowers)
