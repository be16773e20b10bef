"""State of the whole process, which has to stay right in a forked child.

A child inherits our objects, but none of the threads that serve them. It drops the thread-locals of those threads
before any hook runs there, so we prepare in the parent.
"""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

_leaked_at_fork: weakref.WeakSet[object] = weakref.WeakSet()
_held: list[list[object]] = []  # What is to be leaked, while a fork is under way.
_forking = threading.RLock()
F = TypeVar("F", bound=Callable[..., Any])


class Origin:
    """Tells whether its owner was made before a fork."""

    forks = 0  # This count is read for every frame, and is cheaper to read than the process's id.

    def __init__(self) -> None:
        self._forks, self._process = Origin.forks, os.getpid()

    @property
    def inherited(self) -> bool:
        return self._process != os.getpid() if _held else self._forks != Origin.forks

    def refuse_if_inherited(self) -> None:
        if self.inherited:
            raise RuntimeError(
                "this loader was started before a fork, and its threads do not survive one; start it in the child"
            )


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


def once(function: F) -> F:
    """Caches as `functools.cache` does, but threads that ask at the same time share one call."""
    cached, lock = functools.cache(function), [threading.RLock()]
    os.register_at_fork(after_in_child=lambda: lock.insert(0, threading.RLock()))

    @functools.wraps(function)
    def shared(*arguments: Hashable) -> Any:
        with lock[0]:
            return cached(*arguments)

    return cast(F, shared)


class WhileNeeded:
    """Decorates a generator that changes the process, yields, and undoes that. A forked child starts unchanged."""

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change, self._lock = change, threading.RLock()
        self._holders: set[object] = set()
        os.register_at_fork(before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._forget)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                next(made := self._change())
                self._made = made
            self._holders.add(holder := object())
        try:
            yield
        finally:
            with self._lock:
                self._let_go({holder})

    def _let_go(self, holders: set[object]) -> None:
        if self._holders and holders >= self._holders:
            next(self._made, None)
        self._holders -= holders

    def _forget(self) -> None:
        self._let_go(set(self._holders))
        self._lock._at_fork_reinit()  # type: ignore[attr-defined]
