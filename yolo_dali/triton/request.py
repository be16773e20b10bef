"""What a client asks for, checked."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from yolo_dali.runtime import arguments

PARAMETERS = ("path", "interval", "start", "end", "first_frame")


class Refusal(Exception):
    """The client's mistake, or its file's. Only this kind of message is sent back, and none names a server's path."""


class Span(NamedTuple):
    """The frames that are wanted."""

    interval: float | None = None
    start: float | None = None
    end: float | None = None
    first_frame: int = 0


def parse(parameters: Mapping[str, Any], content: bytes | None) -> tuple[str | bytes, Span]:
    """The path or the file's bytes, and the span."""
    for name in set(parameters).difference(PARAMETERS):  # Others may be for another model of an ensemble.
        if meant := difflib.get_close_matches(name.lower(), PARAMETERS, 1, cutoff=0.85):
            raise Refusal(f"there is no parameter {name!r}; did you mean {meant[0]!r}?")
    if ("path" in parameters) == (content is not None):
        raise Refusal("give either the input `file` or the parameter `path`")
    if content is None and not isinstance(parameters["path"], str):
        raise Refusal(f"path must be a string, got {parameters['path']!r}")
    interval, start, end, first_frame = (_number(parameters.get(name)) for name in Span._fields)
    try:
        arguments.span(start, end)
        interval = None if interval is None else arguments.seconds("interval", interval)
        first_frame = 0 if first_frame is None else arguments.whole("first_frame", first_frame, 0)
    except ValueError as error:
        raise Refusal(str(error)) from None
    return parameters["path"] if content is None else content, Span(interval, start, end, first_frame)


def _number(value: Any) -> Any:
    """Older clients can send a fraction only as a string."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value
