"""A pool makes the labels, pictures, crops and rows of stretches of frames, and one thread writes them in order."""

import collections
import contextlib
import io
import math
import os
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from yolo_dali.detect.detector import Detector
from yolo_dali.detect.found import Found
from yolo_dali.detect.results import files, record
from yolo_dali.detect.results.files import File
from yolo_dali.detect.results.names import Saves
from yolo_dali.detect.results.record import Entry
from yolo_dali.detect.results.tables import Table, tables_of
from yolo_dali.device.card import card_of
from yolo_dali.encode.encoder import is_hardware
from yolo_dali.encode.encoding import InOrder
from yolo_dali.encode.movie import Encoded, Movie
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime.limits import usable_cores
from yolo_dali.runtime.logs import log

MAX_THREADS = 32
MIN_STRETCH_FRAMES, STRETCH_FRAMES, DRAWN_STILLS = 8, 60, 8
RESERVED_FRAMES = 10_000  # A camera's numbers are recorded ahead of their use, so that none is used twice after a kill.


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

    def make(self, stretch: ResultStretch) -> Iterator[np.ndarray]:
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

    def _drawn(self, found: Found) -> np.ndarray:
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


def _encoded(name: str, picture: np.ndarray) -> File:
    """Encodes a picture in the format of its name, or as a PNG where OpenCV cannot write that, as with a DNG."""
    with contextlib.suppress(cv2.error):
        is_encoded, data = cv2.imencode(name[name.rfind(".") :], picture)
        if is_encoded:
            return name, data.tobytes()
    return f"{name}.png", cv2.imencode(".png", picture)[1].tobytes()


class Writer:
    """Saves the frames' results, and fills in the sources' entries. One thread at a time may call it.

    After a failure nothing more is written, so that the record lists only what is whole.
    """

    def __init__(
        self, folder: Path, options: Namespace, detector: Detector, new_movie: Callable[[Shot], Movie]
    ) -> None:
        self._folder, self._saves, self._new_movie = folder, Saves.of(vars(options)), new_movie
        self.frames = self.boxes = 0
        self.statuses = collections.Counter[str]()
        self.needs_originals = self._saves.pictures or self._saves.crops
        self._has_few_encoders = self._saves.pictures and is_hardware(options.video_codec)
        self._budget_bytes = default_budget(card_of(detector.device)) // 2  # It bounds the originals that wait.
        self._maker = Maker(options, self._saves, detector)
        threads = min(usable_cores(), MAX_THREADS) if self.needs_originals else 1
        self._making = ThreadPoolExecutor(threads, "yolo_dali drawing")
        self._writing = InOrder(threads * 3 // 2 + 8, self._budget_bytes)
        self._stretch, self._has_failed = ResultStretch(), False
        self._movies: dict[Entry, Movie] = {}
        self._open_movies: set[Movie] = set()
        self._begun: set[Entry] = set()
        self._next_frames: dict[Entry, int] = {}  # Only cameras have one.

    def add(self, shot: Shot) -> None:
        shots, source = self._stretch.shots, shot.source
        if shots and shots[-1].source is not source and (source.is_video or shots[-1].source.is_video):
            self.flush()
        self._stretch.shots.append(shot)
        if len(self._stretch.shots) >= self._full_length(shot):
            self.flush()

    def end_movie(self, source: Entry) -> None:
        """Closes the source's video, if it has one. Its next frame begins another."""
        if self._saves.pictures and source.is_video:
            if self._stretch.shots:
                self.flush()
            if movie := self._movies.pop(source, None):
                self._stretch.ended.append((source, movie))
                self.flush(waits=self._has_few_encoders)

    def finish(self, source: Entry, why_skipped: str, why_damaged: str) -> None:
        self.end_movie(source)
        self._stretch.finished.append((source, why_skipped, why_damaged))

    def flush(self, waits: bool = False) -> None:
        stretch, self._stretch = self._stretch, ResultStretch()
        shots, pictures, encode = stretch.shots, self._maker.make(stretch), None
        if shots and self._saves.pictures and (source := shots[0].source).is_video:
            if source not in self._movies:
                self._movies[source] = self._new_movie(shots[0])
                self._open_movies.add(self._movies[source])
            stretch.movie = self._movies[source]
            encode = stretch.movie.stretch([shot.seconds for shot in shots], pictures)
        made = self._making.submit(_make, pictures, encode)
        self._writing.call(self._write, stretch, made, held_bytes=sum(map(self._bytes_of, shots)))
        if waits:
            self._writing.wait()

    def close(self) -> None:
        """Writes all that it was given. The videos of unfinished sources are closed too, so that they play."""
        with contextlib.ExitStack() as closing:
            closing.callback(self._close_movies)
            closing.enter_context(self._making)
            closing.callback(self._writing.close)
            self.flush()

    def _full_length(self, shot: Shot) -> int:
        if self.needs_originals and not shot.source.is_video:
            return DRAWN_STILLS
        return min(max(self._budget_bytes // (4 * self._bytes_of(shot) or 1), MIN_STRETCH_FRAMES), STRETCH_FRAMES)

    def _bytes_of(self, shot: Shot) -> int:
        return 3 * math.prod(shot.found.size_hw) * self.needs_originals

    def _write(self, stretch: ResultStretch, made: Future[Encoded]) -> None:
        if self._has_failed:
            return
        self._has_failed = True  # The last line takes this back.
        encoded = made.result()
        record.add(self._folder, self._beginnings(stretch.shots))
        named = [*stretch.files, *named_crops(self._folder, stretch.crops)]
        files.write([(f"{self._folder}/{name}", data) for name, data in named])
        for table, lines in stretch.rows.items():
            if lines:
                table.append(self._folder, lines)
        if stretch.movie:
            stretch.movie.write(encoded)
        for shot in stretch.shots:
            shot.source.frames += 1
            shot.source.boxes += len(shot.found.boxes)
            self.boxes += len(shot.found.boxes)
        self.frames += len(stretch.shots)
        for source, movie in stretch.ended:
            self._open_movies.remove(movie)
            movie.close()
            if movie.refusal:
                source.cause = f"its video is not saved: {movie.refusal}"
                log.warning("%s: %s", source.path, source.cause)
        record.add(self._folder, [self._ending(*finished) for finished in stretch.finished])
        self.statuses.update(str(source.status) for source, *_ in stretch.finished)
        self._has_failed = False

    def _beginnings(self, shots: Sequence[Shot]) -> Iterator[record.Line]:
        """Yields the lines that have to be in the record before these frames' files are written."""
        for source, found, *_ in shots:
            is_new = source not in self._begun or (source.is_camera and (source.height, source.width) != found.size_hw)
            if is_new:
                self._begun.add(source)
                source.height, source.width = found.size_hw
            if source.is_camera:
                self._next_frames[source] = found.frame_number + 1
                if is_new or found.frame_number >= source.next_frame:
                    source.next_frame = found.frame_number + RESERVED_FRAMES
                    yield source.line() | ({"first_frame": found.frame_number} if is_new else {})
            elif is_new:
                yield source.line()

    def _ending(self, source: Entry, why_skipped: str, why_damaged: str) -> record.Line:
        self._begun.discard(source)
        source.cause = "; ".join(filter(None, [why_skipped or why_damaged, source.cause]))
        source.status = "skipped" if why_skipped else "damaged" if source.cause else "done"
        source.next_frame = self._next_frames.get(source, source.next_frame)
        return source.line()

    def _close_movies(self) -> None:
        with contextlib.ExitStack() as closing:
            for movie in self._open_movies:
                closing.callback(movie.close)


def _make(pictures: Iterator[np.ndarray], encode: Callable[[], Encoded] | None) -> Encoded:
    encoded = encode() if encode else None
    deque(pictures, maxlen=0)  # The maker must run to its end, also where no encoder takes its pictures.
    return encoded


def named_crops(folder: Path, crops: Sequence[tuple[Entry, str, bytes]]) -> Iterator[files.File]:
    """Gives each crop the first free number, as detect.py does. The search goes on from the source's last number."""
    taken = set()
    for source, kind, data in crops:
        source.crops = source.crops or {}
        spans = source.crops.setdefault(kind, [])
        number = spans[-1][1] + 1 if spans else 1
        while (name := source.crop(kind, number)) in taken or os.path.lexists(folder / name):
            number += 1
        if spans and (spans[-1][1] == number - 1 or source.is_camera):  # A camera's list must not grow.
            spans[-1][1] = number
        else:
            spans.append([number, number])
        taken.add(name)
        yield name, data
