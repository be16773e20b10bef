"""Shortens the interpreter's switch interval while threads feed the GPU.

They take the interpreter lock some thirty times for each run, for microseconds each. A consumer that is busy in Python
would make them wait 5 ms every time, and the engines would run dry.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from yolo_dali.runtime.forks import WhileNeeded

SHORT_SECONDS = 0.0001

T = TypeVar("T")


@WhileNeeded
def promptly() -> Iterator[None]:
    earlier_seconds = sys.getswitchinterval()
    sys.setswitchinterval(min(earlier_seconds, SHORT_SECONDS))
    yield
    if math.isclose(sys.getswitchinterval(), SHORT_SECONDS):  # An interval that the program has set since stays.
        sys.setswitchinterval(earlier_seconds)


def made_promptly(items: Iterable[T]) -> Iterator[T]:
    """Shortens the interval only while an item is made, so a loader that waits for its consumer changes nothing."""
    upcoming = iter(items)

    def make() -> T | None:
        with promptly():
            return next(upcoming, None)

    return iter(make, None)
