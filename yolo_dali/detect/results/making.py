"""Makes the bytes of detect.py's labels, pictures and crops. Any thread may."""

from __future__ import annotations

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
from yolo_dali.render.pictures import Pixels


class Shot(NamedTuple):
    """`number` is that of its label, and None for a still image. `seconds` is its time in a saved video."""

    source: Entry
    found: Found
    number: int | None
    seconds: float


@dataclass
class Made:
    """The files' paths are relative. A crop gets its name when it is written."""

    files: list[File] = field(default_factory=list)
    crops: list[tuple[Entry, str, bytes]] = field(default_factory=list)


class Maker:
    def __init__(self, options: Namespace, saves: Saves, detector: Detector) -> None:
        self._options, self._saves, self.names = options, saves, detector.names
        self._library, self._painter = detector.model.library, detector.painter

    def make(self, shots: Sequence[Shot], made: Made) -> Iterator[Pixels]:
        """Fills `made` as it goes, and yields the drawn frames of a video."""
        if self._saves.labels:
            made.files += self._labels(shots)
        for source, found, *_ in shots:
            if self._saves.crops and len(found.boxes):
                made.crops += self._crops(source, found)
            if self._saves.pictures and source.is_video:
                yield self.drawn(found.original, found)
            elif self._saves.pictures:
                made.files.append(_encoded(source.picture, self.drawn(found.original, found)))
            found._picture = None

    def drawn(self, picture: Pixels, found: Found) -> Pixels:
        """It draws on the picture that it is given."""
        options = self._options
        return self._painter.draw(picture, found.boxes, options.line_thickness, options.hide_labels, options.hide_conf)

    def _labels(self, shots: Sequence[Shot]) -> Iterator[File]:
        counts = [len(shot.found.boxes) for shot in shots]
        boxes = np.concatenate([shot.found.boxes[::-1] for shot in shots])
        sides = np.repeat(np.array([shot.found.size_hw[::-1] * 2 for shot in shots], np.float32), counts, axis=0)
        low, high = boxes[:, :2], boxes[:, 2:4]
        place = boxes[:, :4] if self._options.save_format else np.hstack([(low + high) / 2, high - low])
        table = np.hstack([boxes[:, 5:], place / sides, boxes[:, 4 : 4 + self._options.save_conf]])
        line, numbers, start = b" ".join([b"%g"] * table.shape[1]) + b"\n", table.ravel().tolist(), 0
        for shot, count in zip(shots, counts, strict=True):
            if count:
                yield (
                    shot.source.label(shot.number),
                    line * count % tuple(numbers[start : start + count * table.shape[1]]),
                )
                start += count * table.shape[1]

    def _crops(self, source: Entry, found: Found) -> Iterator[tuple[Entry, str, bytes]]:
        from PIL import Image  # It comes with YOLOv5.

        for *corners, _, kind in torch.from_numpy(found.boxes[::-1].copy()):
            crop = self._library.save_one_box(corners, found.original, BGR=True, save=False)
            Image.fromarray(crop[..., ::-1]).save(data := io.BytesIO(), "JPEG", quality=95, subsampling=0)
            yield source, self.names[int(kind)], data.getvalue()


def _encoded(name: str, picture: Pixels) -> File:
    """What OpenCV cannot write in its own format, such as a DNG, becomes a PNG."""
    with contextlib.suppress(cv2.error):
        is_encoded, data = cv2.imencode(name[name.rfind(".") :], picture)
        if is_encoded:
            return name, data.tobytes()
    return f"{name}.png", cv2.imencode(".png", picture)[1].tobytes()
