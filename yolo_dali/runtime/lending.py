"""A change to the whole process, which holds only while some thread needs it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator


class WhileNeeded:
    """Decorates a generator that makes the change, yields, and undoes it. A forked child starts without the change."""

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
