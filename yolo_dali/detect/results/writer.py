"""A pool makes the results of stretches of frames side by side, and one thread writes them in order."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yolo_dali.detect.results import files, record
from yolo_dali.detect.results.making import Made, Maker, Shot
from yolo_dali.detect.results.names import Saves
from yolo_dali.detect.results.record import Entry, Status
from yolo_dali.detect.results.tables import tables_of
from yolo_dali.encode.encoder import is_hardware
from yolo_dali.encode.movie import Movie
from yolo_dali.render.pictures import Pixels
from yolo_dali.runtime.limits import usable_cores

MAX_THREADS = 32
MIN_STRETCH_FRAMES, STRETCH_FRAMES, DRAWN_STILLS = 8, 60, 8
RESERVED_FRAMES = 10_000  # A camera's numbers are recorded ahead of their use, so that none is used twice after a kill.

log = logging.getLogger("yolo_dali")


@dataclass
class _Stretch:
    """Frames of one video, or some still images; and the videos and sources that are complete with them."""

    shots: list[Shot] = field(default_factory=list)
    ended: list[tuple[Entry, Movie]] = field(default_factory=list)
    finished: list[tuple[Entry, Status, str]] = field(default_factory=list)
    made: Made = field(default_factory=Made)
    movie: Movie | None = None
    encoded: Any = None
    rows: list[bytes] = field(default_factory=list)


class Writer:
    """For one thread at a time. It fills the sources' entries in.

    After a failure nothing more is written, so that the record lists only what is whole.
    """

    def __init__(
        self,
        folder: Path,
        saves: Saves,
        maker: Maker,
        new_movie: Callable[[Shot], Movie],
        codec: str,
        budget_bytes: int,
    ) -> None:
        """`budget_bytes` bounds the originals that wait."""
        self.frames = self.boxes = 0
        self.statuses = collections.Counter[str]()
        self._folder, self._saves, self._maker = folder, saves, maker
        self._has_few_encoders = saves.pictures and is_hardware(codec)
        self._new_movie, self._budget_bytes, self._tables = new_movie, budget_bytes, tables_of(saves)
        self._needs_originals = saves.pictures or saves.crops
        self._threads = min(usable_cores(), MAX_THREADS) if self._needs_originals else 1
        self._makers = ThreadPoolExecutor(self._threads, "yolo_dali drawing")
        self._writing = ThreadPoolExecutor(1, "yolo_dali writing")
        self._stretch, self._has_failed = _Stretch(), False
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._movies: dict[Entry, Movie] = {}
        self._open_movies: set[Movie] = set()
        self._begun: set[Entry] = set()
        self._next_frames: dict[Entry, int] = {}  # Of the cameras.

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

    def finish(self, source: Entry, status: Status, cause: str) -> None:
        self.end_movie(source)
        self._stretch.finished.append((source, status, cause))

    def flush(self, waits: bool = False) -> None:
        stretch, self._stretch = self._stretch, _Stretch()
        shots, encode = stretch.shots, None
        pictures = self._maker.make(shots, stretch.made) if shots else iter(())
        if shots and self._saves.pictures and (source := shots[0].source).is_video:
            if source not in self._movies:
                self._movies[source] = self._new_movie(shots[0])
                self._open_movies.add(self._movies[source])
            stretch.movie = self._movies[source]
            encode = stretch.movie.stretch([shot.seconds for shot in shots], pictures)
        made = self._makers.submit(self._make, stretch, pictures, encode)
        self._pending.append((self._writing.submit(self._write, stretch, made), sum(map(self._bytes_of, shots))))
        while self._pending and (waits or self._pending[0][0].done() or self._is_full()):
            self._pending.popleft()[0].result()

    def close(self) -> None:
        """Writes all that it was given. The videos of unfinished sources are closed too, so that they play."""
        with contextlib.ExitStack() as closing:
            closing.callback(self._close_movies)
            closing.enter_context(self._makers)
            closing.enter_context(self._writing)
            self.flush()
        for written, _ in self._pending:
            written.result()

    def _full_length(self, shot: Shot) -> int:
        if self._needs_originals and not shot.source.is_video:
            return DRAWN_STILLS
        return min(max(self._budget_bytes // (4 * self._bytes_of(shot) or 1), MIN_STRETCH_FRAMES), STRETCH_FRAMES)

    def _bytes_of(self, shot: Shot) -> int:
        return 3 * math.prod(shot.found.size_hw) * self._needs_originals

    def _is_full(self) -> bool:
        waiting_bytes = sum(nbytes for _, nbytes in self._pending)
        return len(self._pending) > self._threads * 3 // 2 + 8 or waiting_bytes > self._budget_bytes

    def _make(self, stretch: _Stretch, pictures: Iterator[Pixels], encode: Callable[[], Any] | None) -> None:
        stretch.encoded = encode and encode()
        deque(pictures, maxlen=0)
        frames = [(shot.source, shot.found) for shot in stretch.shots]
        stretch.rows = [table.lines(frames, self._maker.names) for table in self._tables]

    def _write(self, stretch: _Stretch, made: Future[None]) -> None:
        if self._has_failed:
            return
        self._has_failed = True  # Unless it gets to the end.
        made.result()
        record.add(self._folder, self._beginnings(stretch.shots))
        named = [*stretch.made.files, *self._named_crops(stretch.made)]
        files.write([(f"{self._folder}/{name}", data) for name, data in named])
        for table, lines in zip(self._tables, stretch.rows, strict=True):
            if lines:
                table.append(self._folder, lines)
        if stretch.movie:
            stretch.movie.write(stretch.encoded)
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
        """The lines that have to be in the record before these frames' files are written."""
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

    def _ending(self, source: Entry, status: Status, cause: str) -> record.Line:
        self._begun.discard(source)
        source.status = "damaged" if source.cause else status
        source.cause = "; ".join(filter(None, [cause, source.cause]))
        source.next_frame = self._next_frames.get(source, source.next_frame)
        return source.line()

    def _named_crops(self, made: Made) -> Iterator[files.File]:
        """Each has the first free number, as in detect.py. The search goes on from the last, where that starts over."""
        taken = set()
        for source, kind, data in made.crops:
            source.crops = source.crops or {}
            spans = source.crops.setdefault(kind, [])
            number = spans[-1][1] + 1 if spans else 1
            while (name := source.crop(kind, number)) in taken or os.path.lexists(self._folder / name):
                number += 1
            if spans and (spans[-1][1] == number - 1 or source.is_camera):  # A camera's list must not grow.
                spans[-1][1] = number
            else:
                spans.append([number, number])
            taken.add(name)
            yield name, data

    def _close_movies(self) -> None:
        with contextlib.ExitStack() as closing:
            for movie in self._open_movies:
                closing.callback(movie.close)
