"""Shortens the interpreter's switch interval while threads feed the card.

They take the interpreter lock some thirty times for each run, for microseconds each. A consumer that is busy in Python
would make them wait 5 ms every time, and the engines would run dry.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterator

SHORT_SECONDS = 0.0001

_lock = threading.Lock()
_holders: set[object] = set()
_earlier_seconds = 0.0


@contextlib.contextmanager
def promptly() -> Iterator[None]:
    global _earlier_seconds
    with _lock:
        if not _holders:
            _earlier_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(_earlier_seconds, SHORT_SECONDS))
        _holders.add(holder := object())
    try:
        yield
    finally:
        with _lock:
            _let_go({holder})


def _let_go(holders: set[object]) -> None:
    """An interval that the program has set in the meantime stays."""
    if _holders and holders >= _holders and math.isclose(sys.getswitchinterval(), SHORT_SECONDS):
        sys.setswitchinterval(_earlier_seconds)
    _holders.difference_update(holders)


def _enter_child() -> None:
    _let_go(set(_holders))
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_enter_child)
