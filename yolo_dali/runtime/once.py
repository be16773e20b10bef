"""Results that are slow to get, and kept for the life of the process."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def once(function: F) -> F:
    """Caches as `functools.cache` does, but threads that ask at the same time share one call."""
    cached, lock = functools.cache(function), [threading.RLock()]
    os.register_at_fork(after_in_child=lambda: lock.insert(0, threading.RLock()))

    @functools.wraps(function)
    def shared(*arguments: Hashable) -> Any:
        with lock[0]:
            return cached(*arguments)

    return cast(F, shared)
