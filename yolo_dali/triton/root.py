"""Opens one regular file under the root, whatever path a client sends."""

from __future__ import annotations

import os
import stat
import weakref
from pathlib import PurePosixPath

from yolo_dali.triton.request import Refusal

NO_SUCH_FILE = "`path` names no readable file under the server's root"


class OpenFile:
    """`path` opens this very file for as long as the object lives, whatever happens to its name."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.path, self._status = f"/dev/fd/{descriptor}", os.fstat(descriptor)

    @property
    def is_regular(self) -> bool:
        return stat.S_ISREG(self._status.st_mode)

    @property
    def identity(self) -> tuple[int, ...]:
        status = self._status
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def on_disk(text: str) -> str:
    """Names are UTF-8 on the disk, though Triton starts its Python with ASCII."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def open_under(root: str, path: str) -> OpenFile:
    """`path` is relative to the root, or begins with it. Links are followed, and must end under the root."""
    try:
        relative = PurePosixPath(root, on_disk(path)).relative_to(root)
        if ".." not in relative.parts:  # A way out and back in would tell which folders exist outside.
            # O_PATH only points at the file, so that opening a pipe or a device does nothing.
            file = OpenFile(os.open(os.path.join(root, relative), os.O_PATH))
            is_inside = PurePosixPath(os.readlink(file.path)).is_relative_to(os.path.realpath(root))
            if is_inside and file.is_regular and os.access(file.path, os.R_OK):
                return file
    except (OSError, ValueError):
        pass
    raise Refusal(NO_SUCH_FILE)
