"""Checks what a client asks for, and opens the file that it names."""

import contextlib
import difflib
import os
import stat
import weakref
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from yolo_dali.runtime import arguments

PARAMETERS = ("path", "interval", "start", "end", "first_frame")
NO_SUCH_FILE = "`path` names no readable file under the server's root"


class Refusal(Exception):
    """The client or its file is at fault. Only such messages are sent back, and none names a path on the server."""


class Span(NamedTuple):
    """The frames that a client wants of its file."""

    interval: float | None = None
    start: float | None = None
    end: float | None = None
    first_frame: int = 0


class OpenFile:
    """`path` opens this very file for as long as the object lives, whatever happens to its name."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.path, status = f"/dev/fd/{descriptor}", os.fstat(descriptor)
        self.is_regular = stat.S_ISREG(status.st_mode)
        self.identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def parse(parameters: Mapping[str, Any], content: bytes | None, root: str) -> tuple[OpenFile | bytes, Span]:
    """Returns the file under the root that the request names, or else the bytes that it brings; and its span."""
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
    file = _open_under(root, parameters["path"]) if content is None else content
    return file, Span(interval, start, end, first_frame)


def on_disk(text: str) -> str:
    """Spells a name as it is on the disk, in UTF-8, although Triton starts its Python with ASCII."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def _open_under(root: str, path: str) -> OpenFile:
    """Opens a path that is relative to the root, or begins with it. Links must end under the root."""
    if not root:
        raise Refusal("this model has no root, so it takes no `path`; send the file's bytes as the input `file`")
    with contextlib.suppress(OSError, ValueError):
        relative = PurePosixPath(root, on_disk(path)).relative_to(root)
        if ".." not in relative.parts:  # A way out and back in would tell which folders exist outside.
            # O_PATH only points at the file, so that opening a pipe or a device does nothing.
            file = OpenFile(os.open(os.path.join(root, relative), os.O_PATH))
            is_inside = PurePosixPath(os.readlink(file.path)).is_relative_to(os.path.realpath(root))
            if is_inside and file.is_regular and os.access(file.path, os.R_OK):
                return file
    raise Refusal(NO_SUCH_FILE)


def _number(value: Any) -> Any:
    """Reads a number that an older client could send only as a string."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value
