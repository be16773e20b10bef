"""What a forked child needs. It inherits our objects, but none of the threads that serve them.

A child drops the thread-locals of its parent's other threads before any hook runs there, so we prepare in the parent.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref

_leaked_at_fork: weakref.WeakSet[object] = weakref.WeakSet()
_held: list[list[object]] = []  # What is to be leaked, while a fork is under way.
_forking = threading.RLock()


class Origin:
    """Tells whether its owner was made before a fork."""

    forks = 0  # This count is read for every frame, and is cheaper to read than the process's id.

    def __init__(self) -> None:
        self._forks, self._process = Origin.forks, os.getpid()

    @property
    def inherited(self) -> bool:
        return self._process != os.getpid() if _held else self._forks != Origin.forks


def leak(inherited: object) -> None:
    """Keeps an object for good. In a forked child, its destructor would wait for absent threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def leak_at_fork(owner: object) -> None:
    with _forking:
        _leaked_at_fork.add(owner)


def _prepare() -> None:
    _forking.acquire()
    _held.append(list(_leaked_at_fork))


def _finish() -> list[object]:
    held = _held.pop()
    _forking.release()
    return held


def _enter_child() -> None:
    Origin.forks += 1
    leak(_finish())


os.register_at_fork(before=_prepare, after_in_parent=_finish, after_in_child=_enter_child)
