"""`yolo-dali detect` on files."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolo_dali.detect.command.job import Job
from yolo_dali.detect.detector import Detector
from yolo_dali.detect.feeds import Files
from yolo_dali.detect.progress import Progress
from yolo_dali.detect.results.folder import stamp_of
from yolo_dali.detect.results.making import Shot
from yolo_dali.detect.results.plan import Task
from yolo_dali.detect.results.record import Entry
from yolo_dali.detect.stopping import Stop
from yolo_dali.detect.web_files import Downloaded
from yolo_dali.encode.movie import Form, Movie
from yolo_dali.loaders.images import LoadImages
from yolo_dali.sources.finding import find_sources, image_source
from yolo_dali.sources.memory import Source

MAX_VIDEOS_COUNTED = 100  # Each is opened for the progress bar, before the first frame.


def listed_files(source: str, downloaded: Downloaded | None) -> list[Entry]:
    """In YOLOv5's order, and each once: a list may name a file twice."""
    kinds = {str(file): kind for file, kind in find_sources(downloaded.path if downloaded else source)}
    return [
        Entry(downloaded.shown if downloaded else file, kind == "video", stamp=stamp_of(file))
        for file, kind in kinds.items()
    ]


class _PlannedFiles(LoadImages):
    """It searches for nothing, so every rank reads just what the first one has planned."""

    def __init__(self, tasks: Sequence[Task], downloaded: Downloaded | None, **settings: Any) -> None:
        self._planned = [(downloaded.path if downloaded else entry.path, entry.is_video) for entry, *_ in tasks]
        super().__init__([], on_error="skip", **settings)
        self._late_video = next((index for index, task in enumerate(tasks) if task.is_first_video), -1)

    def _find(self, path: object) -> Sequence[tuple[Source, str]]:
        return [(file, "video") if is_video else (image_source(file), "image") for file, is_video in self._planned]


class FileJob(Job):
    _feed: Files

    def __init__(
        self, options: Namespace, detector: Detector, folder: Path, tasks: Sequence[Task], downloaded: Downloaded | None
    ) -> None:
        picking = {name: getattr(options, name) for name in ("vid_stride", "interval", "start", "end")}
        loader = _PlannedFiles(tasks, downloaded, **detector.model.loader_settings(), **picking)
        super().__init__(options, detector, Files(loader, downloaded), folder, [task.entry for task in tasks])
        self._downloaded = downloaded

    def _write_all(self, progress: Progress, stop: Stop) -> None:
        loader, pending, number = self._feed.loader, deque(self._sources), 0
        progress.show(loader.total_frames if sum(loader.video_flag) <= MAX_VIDEOS_COUNTED else None)
        for found in self._detections:
            if stop.signal:
                return
            while (source := pending[0]).path != found.path:
                self._finish(source, *self._feed.cause(self._file_of(pending.popleft())))
                number = 0
            self._show(found)
            number += 1  # detect.py numbers a video's labels from 1, among the frames that it takes.
            self._writer.add(Shot(source, found, number if source.is_video else None, found.timestamp))
            progress.count(source)
        for source in () if stop.signal else pending:
            self._finish(source, *self._feed.cause(self._file_of(source)))

    def _file_of(self, source: Entry) -> str:
        return self._downloaded.path if self._downloaded else source.path

    def _new_movie(self, first: Shot) -> Movie:
        form = functools.partial(Form.of_file, self._file_of(first.source), first.found.size_hw)
        return Movie(
            self._folder / first.source.picture, self._options.video_codec, self._period_of(first.found), False, form
        )
