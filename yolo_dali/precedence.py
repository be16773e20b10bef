"""Lets the threads that feed the card go before a consumer that is busy in Python.

They take the interpreter lock some thirty times for each run, for microseconds each. A busy consumer makes them wait
5 ms every time, and the engines run dry.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

MAX_SHARE_OF_ABSENCE, MAX_SECONDS = 0.5, 0.005


class Precedence:
    def __init__(self) -> None:
        self._claimants: set[int] = set()
        self._is_clear = threading.Event()
        self._left_at = time.perf_counter()

    @contextlib.contextmanager
    def claimed(self, is_claimed: bool = True) -> Iterator[None]:
        """For a feeding thread. Within a claim, `claimed(False)` marks a long wait."""
        was_claimed = threading.get_ident() in self._claimants
        self._set(is_claimed)
        try:
            yield
        finally:
            self._set(was_claimed)

    def give_way(self) -> None:
        """For the consumer. One that has hardly been away has held nobody up."""
        if self._claimants:
            self._is_clear.clear()
            self._is_clear.wait(min((time.perf_counter() - self._left_at) * MAX_SHARE_OF_ABSENCE, MAX_SECONDS))
        self.mark()

    def mark(self) -> None:
        """For the consumer, after it has waited anyway."""
        self._left_at = time.perf_counter()

    def _set(self, is_claimed: bool) -> None:
        (self._claimants.add if is_claimed else self._claimants.discard)(threading.get_ident())
        if not self._claimants:
            self._is_clear.set()
