"""detect.py's output folder. Any thread may `prepare` a frame; one thread writes them, in order."""

from __future__ import annotations

import collections
import csv
import fcntl
import io
import logging
import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from yolo_dali.detect.feed import Shot
from yolo_dali.detect.movie import Movie
from yolo_dali.loaders.frame import Frame
from yolo_dali.render.pictures import Pixels
from yolo_dali.video.capture import open_capture

LIVE_FPS = 30
TABLE_HEADINGS = b"Image Name,Prediction,Confidence\r\n"

log = logging.getLogger("yolo_dali")


class Prepared(NamedTuple):
    """`boxes` are on the original picture, with the worst first."""

    shot: Shot
    boxes: np.ndarray
    labels: bytes
    original: Pixels | None
    drawn: Pixels | None
    encoded: bytes | None


class Output:
    def __init__(self, folder: Path, options: Namespace, yolov5: SimpleNamespace, class_names: Any) -> None:
        self.folder, self._options, self._yolov5, self._names = folder, options, yolov5, class_names
        self.frames = self.boxes = 0
        self._draws = options.view_img or not options.nosave
        self.needs_originals = self._draws or options.save_crop
        self._movies: dict[int | None, tuple[str, Movie]] = {}
        (folder / "labels" if options.save_txt else folder).mkdir(parents=True, exist_ok=True)

    def prepare(self, shot: Shot, boxes: np.ndarray, size_hw: tuple[int, int], frame: Frame | None) -> Prepared:
        options, boxes = self._options, boxes[::-1]
        labels = self._labels(boxes, size_hw) if options.save_txt else b""
        original = frame.copy() if frame and options.save_crop and len(boxes) else None
        drawn = self._drawn(frame.copy(), boxes) if frame and self._draws else None
        is_saved_still = drawn is not None and shot.number is None and not options.nosave
        return Prepared(shot, boxes, labels, original, drawn, _encoded(drawn, shot.path) if is_saved_still else None)

    def write(self, frames: Sequence[Prepared]) -> None:
        for shot, boxes, labels, original, drawn, encoded in frames:
            if labels:
                name = shot.path.stem if shot.number is None else f"{shot.path.stem}_{shot.number}"
                _write(f"{self.folder}/labels/{name}.txt", labels, "ab")
            if self._options.save_csv and len(boxes):
                self._tabulate(shot, boxes)
            if original is not None:
                self._crop(shot, boxes, original)
            if encoded:
                _write(f"{self.folder}/{shot.path.name}", encoded, "wb")
            elif drawn is not None and shot.number is not None and not self._options.nosave:
                self._movie(shot, drawn).write(drawn)
            self.frames, self.boxes = self.frames + 1, self.boxes + len(boxes)

    def close(self) -> None:
        if self._movies:
            _, (_, movie) = self._movies.popitem()
            try:
                movie.close()
            finally:
                self.close()

    def _labels(self, boxes: np.ndarray, size_hw: tuple[int, int]) -> bytes:
        low, high = boxes[:, :2], boxes[:, 2:4]
        place = boxes[:, :4] if self._options.save_format else np.hstack([(low + high) / 2, high - low])
        columns = [boxes[:, 5:], place / np.array(size_hw[::-1] * 2, np.float32), boxes[:, 4:5]]
        table = np.hstack(columns if self._options.save_conf else columns[:2])
        line = b" ".join([b"%g"] * table.shape[1]) + b"\n"
        return line * len(table) % tuple(table.ravel().tolist())

    def _drawn(self, picture: Pixels, boxes: np.ndarray) -> Pixels:
        options = self._options
        pen = self._yolov5.Annotator(picture, line_width=options.line_thickness, example=str(self._names))
        for *corners, score, kind in boxes.tolist():
            caption = self._names[int(kind)] + ("" if options.hide_conf else f" {score:.2f}")
            pen.box_label(corners, None if options.hide_labels else caption, color=self._yolov5.colors(int(kind), True))
        return pen.result()

    def _tabulate(self, shot: Shot, boxes: np.ndarray) -> None:
        rows = ((shot.path.name, self._names[int(kind)], f"{score:.2f}") for score, kind in boxes[:, 4:].tolist())
        csv.writer(text := io.StringIO()).writerows(rows)
        _write(f"{self.folder}/predictions.csv", os.fsencode(text.getvalue()), "ab", TABLE_HEADINGS)

    def _crop(self, shot: Shot, boxes: np.ndarray, original: Pixels) -> None:
        for *corners, _, kind in torch.from_numpy(boxes.copy()):
            file = self.folder / "crops" / self._names[int(kind)] / f"{shot.path.stem}.jpg"
            self._yolov5.save_one_box(corners, original, file=file, BGR=True)

    def _movie(self, shot: Shot, picture: Pixels) -> Movie:
        """As in detect.py, videos of one name that follow each other are joined."""
        name, movie = self._movies.get(shot.camera, ("", None))
        if movie is None or name != shot.path.name:
            if movie:
                self._movies.pop(shot.camera)[1].close()
            fps = LIVE_FPS if shot.camera is not None else open_capture(str(shot.path), 1).get(cv2.CAP_PROP_FPS)
            movie = Movie((self.folder / shot.path.name).with_suffix(".mp4"), fps, picture.shape[:2])
            self._movies[shot.camera] = shot.path.name, movie
        return movie


def warn_of_shared_names(sources: Iterable[str]) -> None:
    stems = collections.Counter(Path(source).stem for source in sources)
    if shared := [stem for stem, count in stems.items() if count > 1]:
        more = f", as with {len(shared) - 1} more names" if len(shared) > 1 else ""
        log.warning("Several sources are named %s%s, so their outputs may mix or replace each other", shared[0], more)


def _encoded(picture: Any, path: Path) -> bytes | None:
    if cv2.haveImageWriter(f"a{path.suffix}"):
        is_encoded, data = cv2.imencode(path.suffix, picture)
        if is_encoded:
            return data.tobytes()
    log.warning("%s is not saved: OpenCV cannot write it as %s", path.name, path.suffix or "a file without a suffix")
    return None


def _write(path: str, data: bytes, mode: str, headings: bytes = b"") -> None:
    """All of the data or none. `headings` begin a file that other ranks append to as well."""
    with open(path, mode, buffering=0) as file:
        if headings:
            fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        rest = memoryview(data if size else headings + data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            file.truncate(size) if size else os.unlink(path)
            raise OSError(error.errno, error.strerror, path) from None
