"""What a forked child needs. It inherits our objects, but none of the threads that serve them."""

from __future__ import annotations

import ctypes
import os
import weakref

_leaked_at_fork: weakref.WeakSet[object] = weakref.WeakSet()


class Origin:
    """Tells whether its owner was made before a fork."""

    forks = 0  # Cheaper to read than the process's id, and it is read for every frame.

    def __init__(self) -> None:
        self._forks = Origin.forks

    @property
    def inherited(self) -> bool:
        return self._forks != Origin.forks


def leak(inherited: object) -> None:
    """Keeps an object for good. In a forked child, its destructor would wait for absent threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def leak_at_fork(owner: object) -> None:
    _leaked_at_fork.add(owner)


def _enter_child() -> None:
    Origin.forks += 1
    leak(list(_leaked_at_fork))


os.register_at_fork(after_in_child=_enter_child)
