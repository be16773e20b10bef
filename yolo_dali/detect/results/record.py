"""A folder's record of its runs and their sources. docs/results.md has the format."""

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from yolo_dali.detect.results.files import append_lines
from yolo_dali.detect.results.names import NamedSource, Saves

NAME, VERSION = "record.jsonl", 2
OPTIONAL_FIELDS = ("cause", "stamp", "folder", "crops", "is_camera", "next_frame", "dropped", "width", "height")

Spans = list[list[int]]  # Each span is a first and a last number.
Line = dict[str, Any]


@dataclass(eq=False, slots=True)
class Entry(NamedSource):
    """What is known of a source. It has no `status` until it is complete.

    `stamp` is a file's size and time. `crops` has its crops' numbers by class. A camera's frames so far have numbers
    below `next_frame`.
    """

    status: Literal["done", "damaged", "skipped"] | None = None
    frames: int = 0
    boxes: int = 0
    width: int = 0
    height: int = 0
    cause: str = ""
    stamp: Sequence[int] = ()
    crops: dict[str, Spans] | None = None
    next_frame: int = 0
    dropped: int = 0

    def line(self) -> Line:
        """Returns the entry as a line of the record. As in version 1, only a complete source has a `path`."""
        line: Line = {"begun": self.path}
        if self.status:
            line = {"path": self.path, "status": self.status, "frames": self.frames, "boxes": self.boxes}
        line["is_video"] = self.is_video
        if self.stem != self.own_stem:
            line["stem"] = self.stem
        return line | {name: value for name in OPTIONAL_FIELDS if (value := getattr(self, name))}

    @classmethod
    def of(cls, line: Line) -> Self:
        return cls(line.pop("begun"), **line) if "begun" in line else cls(**line)


class Record:
    """Reads a folder's record.

    Attributes:
        version, settings, root, first_video: Those of the latest run. `settings` is None if there has been no run.
        entries: Each source's latest entry, from any run.
        finished: The entries that the latest run has completed.
        halves: For each file that was begun and not completed, the kinds of result that it may have left.
        down: The cameras whose latest outage has had no return.
        sizes: For each camera, the first frame, the width and the height of each size that it has had.
    """

    def __init__(self, folder: Path) -> None:
        self._path, self.version = folder / NAME, VERSION
        self.settings: dict[str, Any] | None = None
        self.root: str | None = None
        self.first_video: str | None = None
        self.entries: dict[str, Entry] = {}
        self.finished: dict[str, Entry] = {}
        self.halves: dict[str, Saves] = {}
        self.sizes: dict[str, list[tuple[int, int, int]]] = {}
        self.down: set[str] = set()
        if not self._path.exists():
            return
        with open(self._path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.endswith(b"\n"):  # A kill may have left half of the last.
                        self._take(json.loads(line))
                except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError):
                    raise ValueError(f"{self._path} is damaged in line {number}; give another --name") from None

    def require(self, settings: Mapping[str, Any]) -> None:
        """Raises unless the latest run had these settings."""
        assert self.settings is not None
        for name, value in settings.items():
            earlier = self.settings.get(name, False if isinstance(value, bool) else None)
            is_unknown = name == "weights" and not earlier  # Version 1 did not record the default weights.
            if earlier != value and not is_unknown:
                raise ValueError(
                    f"--resume needs the settings of the run in {self._path.parent}, where "
                    f"--{name.replace('_', '-')} was {earlier!r}, not {value!r}"
                )

    def _take(self, line: Line) -> None:
        if "version" in line:
            self._take_run(line)
        elif "cleared" in line:
            del self.entries[line["cleared"]], self.halves[line["cleared"]]
        elif "event" not in line:
            self._take_source(line)
        elif "camera" in line:
            (self.down.add if line["event"] == "outage" else self.down.discard)(line["camera"])

    def _take_run(self, line: Line) -> None:
        if line["version"] > VERSION:
            raise ValueError(f"{self._path} was written by a later yolo_dali; upgrade, or give another --name")
        self.version, self.settings, self._saves = line["version"], line["settings"], Saves.of(line["settings"])
        self.root, self.first_video = line.get("root"), line.get("first_video")
        self.finished = self.finished if line.get("resumes") else {}

    def _take_source(self, line: Line) -> None:
        first_frame = line.pop("first_frame", None)
        entry = Entry.of(line)
        self.entries[path := entry.path] = entry
        if entry.status:
            self.finished[path] = entry
            self.halves.pop(path, None)
        elif not entry.is_camera:
            self.finished.pop(path, None)
            self.halves[path] = self._saves
        if first_frame is not None:
            self.sizes.setdefault(path, []).append((first_frame, entry.width, entry.height))


def add(folder: Path, lines: Iterable[Line]) -> None:
    """Appends lines to the folder's record. Any thread of any rank may call this."""
    if text := "".join(json.dumps(line) + "\n" for line in lines):
        append_lines(folder / NAME, text.encode())


def run_line(settings: Mapping[str, Any], root: str | None, first_video: str | None, resumes: bool) -> Line:
    return {"version": VERSION, "resumes": resumes, "settings": settings, "root": root, "first_video": first_video}


def event_line(kind: str, **fields: Any) -> Line:
    return {"event": kind, "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), **fields}
