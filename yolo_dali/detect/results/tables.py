"""The two CSV files. Each row begins with its source."""

from __future__ import annotations

import csv
import io
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from yolo_dali.detect.detector import Found
from yolo_dali.detect.results.files import append_lines
from yolo_dali.detect.results.names import Saves, Source

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
COPIED_BYTES = 2**20

Rows = Iterable[Sequence[Any]]


class Table(NamedTuple):
    name: str
    headings: bytes
    key_of: Callable[[Source], str]
    rows_of: Callable[[Found, Mapping[int, str]], Rows]

    def lines(self, frames: Iterable[tuple[Source, Found]], names: Mapping[int, str]) -> bytes:
        writer = csv.writer(text := io.StringIO())
        for source, found in frames:
            key = as_text(self.key_of(source))
            writer.writerows((key, *row) for row in self.rows_of(found, names))
        return os.fsencode(text.getvalue())

    def append(self, folder: Path, lines: bytes) -> None:
        append_lines(folder / self.name, lines, self.headings)

    def tidy(self, folder: Path, order: Sequence[Source], dropped: Collection[Source] = ()) -> None:
        """Puts the rows into the order of their sources, after those of other runs."""
        if not (path := folder / self.name).exists():
            return
        places = {as_text(self.key_of(source)): place for place, source in enumerate(order)}
        unwanted = {as_text(self.key_of(source)) for source in dropped}
        with open(path, "rb") as old:
            headings, *spans = _spans(old) or [("", 0, 0)]
            kept = [headings, *sorted((s for s in spans if s[0] not in unwanted), key=lambda s: places.get(s[0], -1))]
            with open(draft := path.with_suffix(".new"), "wb") as new:
                for _, start, stop in kept:
                    for at in range(start, stop, COPIED_BYTES):
                        new.write(os.pread(old.fileno(), min(COPIED_BYTES, stop - at), at))
        shutil.copymode(path, draft)
        draft.replace(path)


def as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell


def _spans(file: io.BufferedReader) -> list[tuple[str, int, int]]:
    """For each run of rows of one source: its key, and where it starts and stops. A last half of a row is in none."""
    rows = csv.reader(os.fsdecode(line) for line in file if line.endswith(b"\n"))
    spans, start = [], 0
    for key, alike in itertools.groupby(((row[:1], file.tell()) for row in rows), lambda pair: pair[0]):
        stop = max(end for _, end in alike)
        spans.append(("".join(key), start, stop))
        start = stop
    return spans


def _predictions(found: Found, names: Mapping[int, str]) -> Rows:
    return ((as_text(names[int(kind)]), f"{score:.2f}") for score, kind in found.boxes[::-1, 4:].tolist())


def _detections(found: Found, names: Mapping[int, str]) -> Rows:
    return (
        (
            found.frame_number,
            f"{found.timestamp:.6f}",
            int(kind),
            as_text(names[int(kind)]),
            f"{score:g}",
            *map(int, box),
        )
        for *box, score, kind in found.boxes.tolist()
    )


PREDICTIONS = Table("predictions.csv", b"Image Name,Prediction,Confidence\r\n", lambda s: s.title, _predictions)
DETECTIONS = Table(
    "detections.csv", b"path,frame,time,class,name,confidence,x1,y1,x2,y2\r\n", lambda s: s.path, _detections
)


def tables_of(saves: Saves) -> list[Table]:
    return [PREDICTIONS] * saves.predictions + [DETECTIONS] * saves.detections
