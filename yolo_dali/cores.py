"""Which processor cores our own threads run on."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading

HUDDLE_CORES = 4

_current_core = ctypes.CDLL(None).sched_getcpu


class Cores:
    """Those that the thread which makes this may use."""

    def __init__(self) -> None:
        # Counting from the current core lets processes pick different ones.
        current = _current_core()
        self._all = sorted(os.sched_getaffinity(0), key=lambda core: (core < current, core))
        self._few = self._all[:HUDDLE_CORES]
        self._placement = threading.local()

    @property
    def count(self) -> int:
        return len(self._all)

    def huddle(self) -> None:
        """Keeps the calling thread to a few cores.

        Threads that feed the card take turns at the interpreter lock, so more cores cannot help
        them. Spread out, they wait for idle cores to wake at every turn.
        """
        self._keep_to(self._few)

    def spread(self) -> None:
        self._keep_to(self._all)

    def _keep_to(self, cores: list[int]) -> None:
        if getattr(self._placement, "cores", None) is not cores:
            self._placement.cores = cores
            with contextlib.suppress(OSError):  # The host may have taken the cores away since.
                os.sched_setaffinity(0, cores)


def usable_cores() -> int:
    """For the caller's threads. Ours may be huddled, so they ask their crew."""
    return len(os.sched_getaffinity(0))
