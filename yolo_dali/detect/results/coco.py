"""Writes detections.json in COCO's dataset format. It reads detections.csv twice, and keeps none of it in memory."""

import bisect
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from yolo_dali.detect.results.files import replacing
from yolo_dali.detect.results.record import Entry, Record
from yolo_dali.detect.results.tables import DETECTIONS

NAME = "detections.json"

JsonObject = dict[str, Any]


def write(folder: Path, record: Record, classes: Mapping[int, str]) -> None:
    """Lists the complete files and the cameras. A record of version 1 has no sizes, so its sources are left out."""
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

    with replacing(folder / NAME) as file:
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
