"""The tables of boxes: two CSV files whose rows begin with their source, and detections.json in COCO's format."""

import bisect
import contextlib
import csv
import io
import itertools
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from yolo_dali.detect.found import Found
from yolo_dali.detect.results.files import append_lines, replacing
from yolo_dali.detect.results.names import NamedSource, Saves
from yolo_dali.detect.results.record import Entry, Record

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
COPIED_BYTES = 2**20

Rows = Iterable[Sequence[Any]]
COCO_NAME = "detections.json"

JsonObject = dict[str, Any]


class Table(NamedTuple):
    name: str
    headings: bytes
    key_of: Callable[[NamedSource], str]
    rows_of: Callable[[Found], Rows]

    def cell_of(self, source: NamedSource) -> str:
        return as_text(self.key_of(source))

    def rows(self, folder: Path) -> Iterator[list[str]]:
        """Yields the rows that are on the disk, without the headings."""
        with contextlib.suppress(FileNotFoundError), open(folder / self.name, "rb") as file:
            yield from filter(None, itertools.islice(_whole_rows(file), 1, None))

    def lines(self, frames: Iterable[tuple[NamedSource, Found]]) -> bytes:
        writer = csv.writer(text := io.StringIO())
        for source, found in frames:
            key = self.cell_of(source)
            writer.writerows((key, *row) for row in self.rows_of(found))
        return os.fsencode(text.getvalue())

    def append(self, folder: Path, lines: bytes) -> None:
        append_lines(folder / self.name, lines, self.headings)

    def tidy(self, folder: Path, order: Sequence[NamedSource] = (), dropped: Collection[str] = ()) -> None:
        """Puts the rows into the order of their sources, after those of other runs, and drops those of some keys."""
        if not (path := folder / self.name).exists():
            return
        places = {self.cell_of(source): place for place, source in enumerate(order)}
        unwanted = set(map(as_text, dropped))
        with open(path, "rb") as old:
            headings, *spans = _spans(old) or [("", 0, 0)]
            kept = [headings, *sorted((s for s in spans if s[0] not in unwanted), key=lambda s: places.get(s[0], -1))]
            if kept == [headings, *spans] and kept[-1][2] == old.tell():
                return
            with replacing(path) as new:
                for _, start, stop in kept:
                    for at in range(start, stop, COPIED_BYTES):
                        new.write(os.pread(old.fileno(), min(COPIED_BYTES, stop - at), at))


def as_text(cell: str) -> str:
    """Quotes a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell


def _whole_rows(file: io.BufferedReader) -> Iterator[list[str]]:
    return csv.reader(os.fsdecode(line) for line in file if line.endswith(b"\n"))


def _spans(file: io.BufferedReader) -> list[tuple[str, int, int]]:
    """Returns the key, start and stop of each run of one source's rows. Half a row at the end is left out."""
    spans, start = [], 0
    for key, alike in itertools.groupby(((row[:1], file.tell()) for row in _whole_rows(file)), lambda pair: pair[0]):
        stop = max(end for _, end in alike)
        spans.append(("".join(key), start, stop))
        start = stop
    return spans


def _predictions(found: Found) -> Rows:
    return ((as_text(found.names[int(kind)]), f"{score:.2f}") for score, kind in found.boxes[::-1, 4:].tolist())


def _detections(found: Found) -> Rows:
    frame = found.frame_number, f"{found.timestamp:.6f}"
    for *box, score, kind in found.boxes.tolist():
        yield *frame, int(kind), as_text(found.names[int(kind)]), f"{score:g}", *(f"{side:g}" for side in box)


PREDICTIONS = Table("predictions.csv", b"Image Name,Prediction,Confidence\r\n", lambda s: s.title, _predictions)
DETECTIONS = Table(
    "detections.csv", b"path,frame,time,class,name,confidence,x1,y1,x2,y2\r\n", lambda s: s.path, _detections
)


def tables_of(saves: Saves) -> list[Table]:
    return [PREDICTIONS] * saves.predictions + [DETECTIONS] * saves.detections


def write_coco(folder: Path, record: Record, classes: Mapping[int, str]) -> None:
    """Writes detections.json from detections.csv, which it reads twice and never holds in memory.

    It lists the complete files and the cameras. A record of version 1 has no sizes, so its sources are left out.
    """
    sources = [entry for entry in record.entries.values() if entry.width and (entry.status or entry.is_camera)]
    parents = {os.path.dirname(entry.path) for entry in sources if os.path.isabs(entry.path)}
    root, by_cell = os.path.commonpath(parents) if parents else "", {DETECTIONS.cell_of(each): each for each in sources}
    empty = sorted((entry for entry in sources if not (entry.is_video or entry.boxes)), key=lambda entry: entry.path)

    def frames() -> Iterator[tuple[Entry, list[list[str]]]]:
        for (cell, _), rows in itertools.groupby(DETECTIONS.rows(folder), lambda row: row[:2]):
            if cell in by_cell:
                yield by_cell[cell], list(rows)

    def images() -> Iterator[JsonObject]:
        yield from (_image(entry, root, record, int(rows[0][1]), float(rows[0][2])) for entry, rows in frames())
        yield from (_image(entry, root, record) for entry in empty)

    with replacing(folder / COCO_NAME) as file:
        categories = [{"id": kind, "name": name, "supercategory": "none"} for kind, name in classes.items()]
        file.write(json.dumps({"info": {"root": root}, "licenses": [], "categories": categories})[:-1].encode())
        _write_list(file, "images", images())
        annotations = (_annotation(image, row) for image, (_, rows) in enumerate(frames(), 1) for row in rows)
        _write_list(file, "annotations", annotations)
        file.write(b"}\n")


def _write_list(file: BinaryIO, name: str, items: Iterable[JsonObject]) -> None:
    """Writes a JSON list, and gives each item its place, from 1, as its id."""
    file.write(f',\n"{name}": ['.encode())
    for number, item in enumerate(items, 1):
        file.write(f"{',' * (number > 1)}\n{json.dumps({'id': number} | item)}".encode())
    file.write(b"\n]")


def _image(entry: Entry, root: str, record: Record, frame: int = 0, seconds: float = 0.0) -> JsonObject:
    name = entry.path.removeprefix(os.path.join(root, "")) if root else entry.path
    width, height = entry.width, entry.height
    if sizes := record.sizes.get(entry.path):
        _, width, height = sizes[max(bisect.bisect(sizes, frame, key=lambda size: size[0]) - 1, 0)]
    image = {"file_name": f"{name}#{frame}" if entry.is_video else name, "width": width, "height": height}
    return image | {"video": name, "frame": frame, "time": seconds} if entry.is_video else image


def _annotation(image: int, row: list[str]) -> JsonObject:
    left, top, right, bottom = (float(side) if "." in side or "e" in side else int(side) for side in row[6:])
    box = [left, top, round(right - left, 4), round(bottom - top, 4)]
    found = {"category_id": int(row[3]), "bbox": box, "area": box[2] * box[3], "score": float(row[5])}
    return {"image_id": image, **found, "iscrowd": 0, "segmentation": []}
