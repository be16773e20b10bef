"""`yolo-dali detect` on cameras or the screen, for as long as it is left running."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import itertools
import math
import os
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from yolo_dali.detect.command.job import Job
from yolo_dali.detect.detector import Detector
from yolo_dali.detect.feeds import Cameras, Screen
from yolo_dali.detect.found import Found
from yolo_dali.detect.progress import Progress
from yolo_dali.detect.results import record
from yolo_dali.detect.results.making import Shot
from yolo_dali.detect.results.record import Entry
from yolo_dali.detect.stopping import Stop
from yolo_dali.encode.movie import Form, Movie
from yolo_dali.encode.pace import Pace
from yolo_dali.live.mailbox import CameraState

POLL_SECONDS, REPORT_SECONDS = 0.25, 60.0
GRACE_SECONDS = 5.0  # After a segment's end, for its last frames to pass the model.


class CameraJob(Job):
    """A second thread keeps the record and the videos up to date, also while every camera is down."""

    _feed: Cameras | Screen

    def __init__(
        self, options: Namespace, detector: Detector, feed: Cameras | Screen, folder: Path, sources: list[Entry]
    ) -> None:
        super().__init__(options, detector, feed, folder, sources)
        self._by_name = {source.path: source for source in sources}
        self._first_frames = {source: source.next_frame for source in sources}
        self._paces: dict[Entry, Pace] = {}
        self._segment_ends: dict[Entry, float] = {}  # Of the videos that are open.
        self._movie_times: dict[Entry, int] = {}
        self._writing = threading.Lock()

    def _write_all(self, progress: Progress, stop: Stop) -> None:
        progress.show(None, needs_terminal=True)
        with self._watched():
            for found in self._detections:
                if stop.signal:
                    break
                self._show(found)
                with self._writing:
                    self._write(source := self._by_name[found.path], found)
                progress.count(source)
        for source in self._sources:
            skipped, damaged = self._feed.cause(source.path)
            source.dropped = self._detections.dropped.get(source.path, 0)
            is_overloaded = source.dropped and not self._options.view_img  # A window takes only the newest frame.
            causes = [damaged, f"{source.dropped} frames were dropped" if is_overloaded else ""]
            self._finish(source, skipped, "; ".join(filter(None, causes)))

    def _write(self, source: Entry, found: Found) -> None:
        """A frame's label and its rows get one number, which goes on from the earlier runs."""
        seconds = found.timestamp
        if isinstance(self._feed, Cameras):
            seconds = self._pace_of(source).seconds_of(found.frame_number, seconds, found.fps)
        self._end_segment(source, found.timestamp)
        segment_seconds = self._options.segment
        self._segment_ends.setdefault(source, (found.timestamp // segment_seconds + 1) * segment_seconds)
        found.frame_number += self._first_frames[source]
        self._writer.add(Shot(source, found, found.frame_number, seconds))
        self._writer.flush()

    def _pace_of(self, source: Entry) -> Pace:
        if source not in self._paces:
            assert isinstance(self._feed, Cameras)
            self._paces[source] = Pace(math.isfinite(self._feed.loader.frames[self._feed.names.index(source.path)]))
        return self._paces[source]

    def _end_segment(self, source: Entry, now: float) -> None:
        if now >= self._segment_ends.get(source, math.inf):
            del self._segment_ends[source]
            self._writer.end_movie(source)

    def _new_movie(self, first: Shot) -> Movie:
        """It is named by its first frame's second, or by the next second that no other video has."""
        source, stem = first.source, f"{self._folder}/{first.source.folder}{first.source.stem}"
        for second in itertools.count(max(int(first.found.timestamp), self._movie_times.get(source, 0) + 1)):
            path = Path(f"{stem}_{datetime.datetime.fromtimestamp(second, datetime.UTC):%Y%m%dT%H%M%SZ}.mp4")
            if not os.path.lexists(path):
                break
        self._movie_times[source] = second
        form = next((Form(state.pixel_aspect) for state in self._states() if state.name == source.path), Form())
        return Movie(path, self._options.video_codec, self._period_of(first.found), True, lambda: form)

    def _states(self) -> list[CameraState]:
        return self._feed.loader.cameras if isinstance(self._feed, Cameras) else []

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        is_over = threading.Event()
        with ThreadPoolExecutor(1, "yolo_dali monitor") as thread:
            watching = thread.submit(self._watch, is_over)
            watching.add_done_callback(lambda done: self._detections.close() if done.exception() else None)
            try:
                yield
            finally:
                is_over.set()
        watching.result()

    def _watch(self, is_over: threading.Event) -> None:
        events, report_at = _Events(self._sources), time.monotonic() + REPORT_SECONDS
        while not is_over.wait(POLL_SECONDS):
            lines = list(events.changes(states := self._states()))
            if time.monotonic() >= report_at:
                report_at += REPORT_SECONDS
                lines.append(events.report(states))
                ctypes.CDLL(None).malloc_trim(0)  # glibc's arenas would keep more and more of what encoders have freed.
            record.add(self._folder, lines)
            with self._writing:
                for source in self._sources:
                    self._end_segment(source, time.time() - GRACE_SECONDS)


class _Events:
    """Turns the cameras' states into lines for a monitor."""

    def __init__(self, sources: list[Entry]) -> None:
        self._sources, self._down = sources, set[str]()
        self._reconnects = dict.fromkeys((source.path for source in sources), 0)
        self._totals = dict.fromkeys(self._reconnects, (0, 0))

    def changes(self, states: list[CameraState]) -> Iterator[record.Line]:
        """An outage may also begin and end between two looks."""
        for state in states:
            has_reconnected, self._reconnects[state.name] = (
                state.reconnects > self._reconnects[state.name],
                state.reconnects,
            )
            if has_reconnected and state.name not in self._down:
                yield self._outage(state.name, "its connection broke")
            if state.name in self._down and (has_reconnected or state.connected):
                self._down.remove(state.name)
                yield record.event_line("return", camera=state.name)
            if state.error and state.name not in self._down:
                yield self._outage(state.name, state.error)

    def report(self, states: list[CameraState]) -> record.Line:
        """Each camera's frames and drops since the last report."""
        dropped, cameras = {state.name: state.dropped for state in states}, {}
        for source in self._sources:
            earlier = self._totals[source.path]
            self._totals[source.path] = now = source.frames, dropped.get(source.path, 0)
            cameras[source.path] = {"frames": now[0] - earlier[0], "dropped": now[1] - earlier[1]}
        return record.event_line("minute", cameras=cameras)

    def _outage(self, name: str, cause: str) -> record.Line:
        self._down.add(name)
        return record.event_line("outage", camera=name, cause=cause)
