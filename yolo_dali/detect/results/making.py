"""Makes the bytes of labels, pictures, crops and rows. Several threads may do so at once."""

import contextlib
import io
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np
import torch

from yolo_dali.detect.detector import Detector
from yolo_dali.detect.found import Found
from yolo_dali.detect.results.files import File
from yolo_dali.detect.results.names import Saves
from yolo_dali.detect.results.record import Entry
from yolo_dali.detect.results.tables import Table, tables_of
from yolo_dali.encode.movie import Movie
from yolo_dali.render.pictures import Pixels


class Shot(NamedTuple):
    """A frame to save. `number` names its label, and is None for a still. `seconds` is its time in a saved video."""

    source: Entry
    found: Found
    number: int | None
    seconds: float


@dataclass
class ResultStretch:
    """Frames of one video, or some still images, and all that is written with them.

    The `files` have relative paths, and a crop gets its name only when it is written. The `ended` videos and the
    `finished` sources are complete once this stretch is written.
    """

    shots: list[Shot] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    crops: list[tuple[Entry, str, bytes]] = field(default_factory=list)
    rows: dict[Table, bytes] = field(default_factory=dict)
    movie: Movie | None = None
    ended: list[tuple[Entry, Movie]] = field(default_factory=list)
    finished: list[tuple[Entry, str, str]] = field(default_factory=list)


class Maker:
    def __init__(self, options: Namespace, saves: Saves, detector: Detector) -> None:
        self._options, self._saves, self._detector = options, saves, detector

    def make(self, stretch: ResultStretch) -> Iterator[Pixels]:
        """Fills in the stretch's files, crops and rows as it goes, and yields the drawn frames of a video."""
        frames = [(shot.source, shot.found) for shot in stretch.shots]
        stretch.rows = {table: table.lines(frames) for table in tables_of(self._saves)}
        if self._saves.labels and frames:
            stretch.files += self._labels(stretch.shots)
        for source, found in frames:
            if self._saves.crops and len(found.boxes):
                stretch.crops += self._crops(source, found)
            if self._saves.pictures and source.is_video:
                yield self._drawn(found)
            elif self._saves.pictures:
                stretch.files.append(_encoded(source.picture, self._drawn(found)))
            found._picture = None

    def _drawn(self, found: Found) -> Pixels:
        """Draws on the original itself, which saves a copy."""
        options, draw = self._options, self._detector.painter.draw
        return draw(found.original, found.boxes, options.line_thickness, options.hide_labels, options.hide_conf)

    def _labels(self, shots: Sequence[Shot]) -> Iterator[File]:
        counts = [len(shot.found.boxes) for shot in shots]
        boxes = np.concatenate([shot.found.boxes[::-1] for shot in shots])
        sides = np.repeat(np.array([shot.found.size_hw[::-1] * 2 for shot in shots], np.float32), counts, axis=0)
        low, high = boxes[:, :2], boxes[:, 2:4]
        place = boxes[:, :4] if self._options.save_format else np.hstack([(low + high) / 2, high - low])
        table = np.hstack([boxes[:, 5:], place / sides, boxes[:, 4 : 4 + self._options.save_conf]])
        line = b" ".join([b"%g"] * table.shape[1]) + b"\n"
        for shot, rows in zip(shots, np.split(table, np.cumsum(counts[:-1], dtype=int)), strict=True):
            if len(rows):
                yield shot.source.label(shot.number), line * len(rows) % tuple(rows.ravel().tolist())

    def _crops(self, source: Entry, found: Found) -> Iterator[tuple[Entry, str, bytes]]:
        from PIL import Image  # It comes with YOLOv5.

        for *corners, _, kind in torch.from_numpy(found.boxes[::-1].copy()):
            crop = self._detector.model.library.save_one_box(corners, found.original, BGR=True, save=False)
            Image.fromarray(crop[..., ::-1]).save(data := io.BytesIO(), "JPEG", quality=95, subsampling=0)
            yield source, found.names[int(kind)], data.getvalue()


def _encoded(name: str, picture: Pixels) -> File:
    """Encodes a picture in the format of its name, or as a PNG where OpenCV cannot write that, as with a DNG."""
    with contextlib.suppress(cv2.error):
        is_encoded, data = cv2.imencode(name[name.rfind(".") :], picture)
        if is_encoded:
            return name, data.tobytes()
    return f"{name}.png", cv2.imencode(".png", picture)[1].tobytes()
