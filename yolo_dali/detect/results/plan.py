"""The plan of a run: every source that is to be done, its names and its rank. Its file is also the folder's lock."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from yolo_dali.detect.results.record import Entry

NAME = "plan.jsonl"


class Task(NamedTuple):
    """`is_first_video` decides which frames a stride takes, as it does in YOLOv5."""

    entry: Entry
    rank: int = 0
    is_first_video: bool = False


class PlanFile:
    """The first rank makes and locks the file, and the others join it. The system frees a killed process's lock."""

    def __init__(self, folder: Path, joins: bool = False) -> None:
        self._path = folder / NAME
        while True:
            self._file = open(self._path, "r+" if joins else "a+", encoding="ascii")  # noqa: SIM115
            if not self._lock(fcntl.LOCK_SH if joins else fcntl.LOCK_EX):
                self._file.close()
                raise ValueError(f"another run is at work in {folder}; wait for it to end, or give another --name")
            with contextlib.suppress(FileNotFoundError):  # A run that has just ended may have removed the file.
                if os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path)):
                    return
            self._file.close()

    def write(self, tasks: Iterable[Task]) -> None:
        """Writes the plan, and then shares the lock so that the other ranks may join."""
        self._file.truncate(0)
        self._file.writelines(json.dumps([rank, is_first, entry.line()]) + "\n" for entry, rank, is_first in tasks)
        self._file.flush()
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def tasks_of(self, rank: int) -> list[Task]:
        self._file.seek(0)
        own = (json.loads(line) for line in self._file if line.startswith(f"[{rank},"))
        return [Task(Entry.of(fields), rank, is_first_video) for _, is_first_video, fields in own]

    def close(self) -> None:
        """Unlocks the folder. The last rank to leave also removes the plan."""
        if not self._file.closed:
            with contextlib.suppress(OSError), self._file:  # On a full disk, closing fails as the write did.
                if self._lock(fcntl.LOCK_EX):
                    self._path.unlink()

    def _lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
