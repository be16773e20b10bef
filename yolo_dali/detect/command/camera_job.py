"""`yolo-dali detect` on cameras or the screen, for as long as it is left running."""

import contextlib
import ctypes
import datetime
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from yolo_dali.detect.command.job import DetectionJob, Invocation
from yolo_dali.detect.feeds import AnyFeed, CameraFeed, is_screen, open_live, states_of
from yolo_dali.detect.found import Found
from yolo_dali.detect.results import record
from yolo_dali.detect.results.folder import Folder
from yolo_dali.detect.results.record import Entry
from yolo_dali.detect.results.writer import Shot
from yolo_dali.detect.terminal import log_with_times
from yolo_dali.encode.encoder import require_encoder
from yolo_dali.encode.movie import Form, Movie, Pace
from yolo_dali.live.address import parse_sources
from yolo_dali.live.mailbox import CameraState

OPENING_POLL_SECONDS, POLL_SECONDS, REPORT_SECONDS = 0.05, 0.25, 60.0
GRACE_SECONDS = 5.0  # A segment's video stays open for so long after its end, while its last frames pass the model.


def detect_on_cameras(invocation: Invocation) -> int:
    """Runs the job on cameras. It locks the folder first, so that a refused run takes no camera's connection."""
    options = invocation.options
    if invocation.rank.count > 1:
        raise ValueError("torchrun is for files; for cameras, start one command for each GPU")
    if (options.exist_ok or options.resume) and not is_screen(options.source):
        _require_lasting_names(options.source)
    settings = invocation.loader_settings()
    with log_with_times(), invocation.taken_folder() as folder:
        feed = open_live(options.source, buffer=not options.view_img, **settings)  # A window wants the newest frame.
        with feed.loader:
            _require_a_frame(feed)
            if not options.nosave:
                require_encoder(options.video_codec, len(feed.names))
            tasks = folder.prepare([Entry(name, is_video=True, is_camera=True) for name in feed.names])
            status = CameraJob(invocation, feed, folder, [task.entry for task in tasks]).run()
        folder.complete()
    return status


def _require_lasting_names(source: str) -> None:
    """Raises for cameras that only their order tells apart, since an edit of the list would mix up their results."""
    targets: dict[str, str] = {}
    for address in parse_sources(source):
        if targets.setdefault(address.shown, address.target) != address.target:
            raise ValueError(f"several cameras show as {address.shown}; in the list, put a name before each one's URL")


def _require_a_frame(feed: AnyFeed) -> None:
    """Waits until some camera has a frame, and raises if every camera has failed."""
    while (cameras := states_of(feed)) and not any(camera.decoded for camera in cameras):
        if all(camera.error for camera in cameras):
            raise ConnectionError(f"Failed to open {cameras[0].name}: {cameras[0].error}")
        time.sleep(OPENING_POLL_SECONDS)


class CameraJob(DetectionJob):
    """A second thread keeps the record and the videos up to date, also while every camera is down."""

    def __init__(self, invocation: Invocation, feed: AnyFeed, folder: Folder, sources: list[Entry]) -> None:
        super().__init__(invocation, feed, folder.path, sources)
        self._events = _Events(sources, folder.cameras_down)
        self._by_name = {source.path: source for source in sources}
        self._first_frames = {source: source.next_frame for source in sources}
        self._paces: dict[Entry, Pace] = {}
        self._segment_ends: dict[Entry, float] = {}  # Only a camera whose video is open has one.
        self._movie_times: dict[Entry, int] = {}
        self._writing = threading.Lock()

    def _write_all(self) -> None:
        self._open_bar(None, is_hidden=not sys.stderr.isatty())  # A bar that runs for months would fill a log.
        with self._watched():
            for found in self._detections:
                if self._stop.signal:
                    break
                self._show(source := self._by_name[found.path], found)
                with self._writing:
                    self._write(source, found)
        for source in self._sources:
            skipped, damaged = self._feed.causes(source.path)
            source.dropped = self._detections.dropped.get(source.path, 0)
            is_overloaded = source.dropped and not self._options.view_img  # A window takes only the newest frame.
            causes = [damaged, f"{source.dropped} frames were dropped" if is_overloaded else ""]
            self._writer.finish(source, skipped, "; ".join(filter(None, causes)))

    def _write(self, source: Entry, found: Found) -> None:
        """Saves a frame's results under one number, which goes on from the earlier runs."""
        seconds = self._seconds_in_video(source, found)
        self._end_segment(source, found.timestamp)
        segment_seconds = self._options.segment
        self._segment_ends.setdefault(source, (found.timestamp // segment_seconds + 1) * segment_seconds)
        found.frame_number += self._first_frames[source]
        self._writer.add(Shot(source, found, found.frame_number, seconds))
        self._writer.flush()

    def _seconds_in_video(self, source: Entry, found: Found) -> float:
        if not isinstance(self._feed, CameraFeed):
            return found.timestamp
        if source not in self._paces:
            self._paces[source] = Pace(math.isfinite(self._feed.loader.frames[self._feed.names.index(source.path)]))
        return self._paces[source].seconds_of(found.frame_number, found.timestamp, found.fps)

    def _end_segment(self, source: Entry, now: float) -> None:
        if now >= self._segment_ends.get(source, math.inf):
            del self._segment_ends[source]
            self._writer.end_movie(source)

    def _new_movie(self, first: Shot) -> Movie:
        """Starts a video that is named by its first frame's second, or by the next second that no other video has."""
        source, stem = first.source, f"{self._folder}/{first.source.folder}{first.source.stem}"
        for second in itertools.count(max(int(first.found.timestamp), self._movie_times.get(source, 0) + 1)):
            path = Path(f"{stem}_{datetime.datetime.fromtimestamp(second, datetime.UTC):%Y%m%dT%H%M%SZ}.mp4")
            if not os.path.lexists(path):
                break
        self._movie_times[source] = second
        form = next((Form(state.pixel_aspect) for state in states_of(self._feed) if state.name == source.path), Form())
        return Movie(path, self._options.video_codec, self._period_of(first.found), True, lambda: form)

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
        report_at = time.monotonic() + REPORT_SECONDS
        while not is_over.wait(POLL_SECONDS):
            lines = list(self._events.changes(states := states_of(self._feed)))
            if time.monotonic() >= report_at:
                report_at += REPORT_SECONDS
                lines.append(self._events.report(states))
                ctypes.CDLL(None).malloc_trim(0)  # glibc's arenas would keep more and more of what encoders have freed.
            record.add(self._folder, lines)
            with self._writing:
                for source in self._sources:
                    self._end_segment(source, time.time() - GRACE_SECONDS)


class _Events:
    """Turns the cameras' states into lines for a monitor."""

    def __init__(self, sources: list[Entry], down: set[str]) -> None:
        self._sources, self._down = sources, down
        self._reconnects = dict.fromkeys((source.path for source in sources), 0)
        self._totals = dict.fromkeys(self._reconnects, (0, 0))

    def changes(self, states: list[CameraState]) -> Iterator[record.Line]:
        """Yields each outage and return since the last call. An outage may begin and end between two calls."""
        for state in states:
            has_reconnected = state.reconnects > self._reconnects[state.name]
            self._reconnects[state.name] = state.reconnects
            if has_reconnected and state.name not in self._down:
                yield self._outage(state.name, "its connection broke")
            if state.name in self._down and (has_reconnected or state.connected):
                self._down.remove(state.name)
                yield record.event_line("return", camera=state.name)
            if state.error and state.name not in self._down:
                yield self._outage(state.name, state.error)

    def report(self, states: list[CameraState]) -> record.Line:
        """Counts each camera's frames and drops since the last report."""
        dropped, cameras = {state.name: state.dropped for state in states}, {}
        for source in self._sources:
            earlier = self._totals[source.path]
            self._totals[source.path] = now = source.frames, dropped.get(source.path, 0)
            cameras[source.path] = {"frames": now[0] - earlier[0], "dropped": now[1] - earlier[1]}
        return record.event_line("minute", cameras=cameras)

    def _outage(self, name: str, cause: str) -> record.Line:
        self._down.add(name)
        return record.event_line("outage", camera=name, cause=cause)
