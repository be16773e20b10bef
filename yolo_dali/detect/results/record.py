"""A folder's record of its runs and their sources. docs/detect.md has the format."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from yolo_dali.detect.results.files import append_lines

NAME, VERSION = "record.jsonl", 1

Status = Literal["done", "damaged", "skipped"]
Spans = list[list[int]]  # Pairs of a first and a last number.


@dataclass
class Entry:
    """A source that has been dealt with. `stamp` is a file's size and time, and `crops` has its numbers by class."""

    path: str
    status: Status
    frames: int
    is_video: bool
    cause: str = ""
    stamp: list[int] = field(default_factory=list)
    folder: str = ""
    stem: str = ""
    crops: dict[str, Spans] = field(default_factory=dict)


class Record:
    """`settings` and `finished` are of the latest run. `entries` has each source's latest, from any run."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self.settings: dict[str, Any] | None = None
        self.entries: dict[str, Entry] = {}
        self.finished: dict[str, Entry] = {}
        *lines, _ = self._path.read_bytes().split(b"\n") if self._path.exists() else [b""]  # The last may be half.
        for number, line in enumerate(lines, 1):
            try:
                self._take(json.loads(line))
            except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
                raise ValueError(f"{self._path} is damaged in line {number}; give another --name") from None

    def begin(self, settings: dict[str, Any]) -> None:
        self._append([{"version": VERSION, "settings": settings}])
        self.settings, self.finished = settings, {}

    def add(self, entries: Iterable[Entry]) -> None:
        self._append({key: value for key, value in vars(e).items() if value not in ("", [], {})} for e in entries)

    def require(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if self.settings is not None and (earlier := self.settings.get(name)) != value:
                raise ValueError(
                    f"--resume needs the settings of the run in {self._path.parent}, where "
                    f"--{name.replace('_', '-')} was {earlier!r}, not {value!r}"
                )

    def _take(self, line: dict[str, Any]) -> None:
        if "version" not in line:
            self.entries[line["path"]] = self.finished[line["path"]] = Entry(**line)
        elif line["version"] > VERSION:
            raise ValueError(f"{self._path} was written by a later yolo_dali; upgrade, or give another --name")
        else:
            self.settings, self.finished = line["settings"], {}

    def _append(self, lines: Iterable[dict[str, Any]]) -> None:
        append_lines(self._path, "".join(json.dumps(line) + "\n" for line in lines).encode())
