"""`yolo-dali detect` on files."""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from yolo_dali.detect.command.job import DetectionJob, Invocation
from yolo_dali.detect.feeds import Downloaded, FileFeed, ListedFiles
from yolo_dali.detect.results.folder import PlanFile, Task
from yolo_dali.detect.results.record import Entry
from yolo_dali.detect.results.writer import Shot
from yolo_dali.encode.encoder import require_encoder
from yolo_dali.encode.movie import Form, Movie
from yolo_dali.sources.finding import find_sources, image_source

MAX_VIDEOS_COUNTED = 100  # The progress bar needs each video's length, and that is read before the first frame.


def detect_in_files(invocation: Invocation, downloaded: Downloaded | None) -> int:
    """Runs the job on files. The first rank finds them and plans the run, and the others read their share."""
    options, rank = invocation.options, invocation.rank
    if not options.nosave:
        require_encoder(options.video_codec)
    if rank.index:
        with contextlib.closing(PlanFile(path := rank.hear("folder"), joins=True)) as plan:
            status = FileJob(invocation, path, plan.tasks_of(rank.index), downloaded).run()
        rank.meet(invocation.stop)
        return status
    kinds = {str(file): kind for file, kind in find_sources(downloaded.path if downloaded else options.source)}
    files = [  # Each comes once, although a list may name a file twice.
        Entry(downloaded.shown if downloaded else file, kind == "video", stamp=_stamp_of(file))
        for file, kind in kinds.items()
    ]
    with invocation.taken_folder() as folder:
        tasks = [task for task in folder.prepare(files, rank.count) if task.rank == 0]
        rank.tell("folder", folder.path)
        status = FileJob(invocation, folder.path, tasks, downloaded).run(folder.earlier_statuses)
        if rank.meet(invocation.stop):  # torchrun would end the other ranks at the first status that is not 0.
            folder.complete()
    return status


class FileJob(DetectionJob):
    _feed: FileFeed

    def __init__(
        self, invocation: Invocation, folder: Path, tasks: Sequence[Task], downloaded: Downloaded | None
    ) -> None:
        planned = ((downloaded.path if downloaded else entry.path, entry.is_video) for entry, *_ in tasks)
        sources = [(file, "video") if is_video else (image_source(file), "image") for file, is_video in planned]
        first_video = next((index for index, task in enumerate(tasks) if task.is_first_video), -1)
        loader = ListedFiles(sources, first_video, **invocation.loader_settings())
        super().__init__(invocation, FileFeed(loader, downloaded), folder, [task.entry for task in tasks])

    def _write_all(self) -> None:
        loader, pending, number = self._feed.loader, deque(self._sources), 0
        total = loader.total_frames if sum(loader.video_flag) <= MAX_VIDEOS_COUNTED else None
        self._open_bar(total, is_hidden=self._invocation.rank.index > 0)
        for found in self._detections:
            if self._stop.signal:
                return
            while (source := pending[0]).path != found.path:
                self._writer.finish(pending.popleft(), *self._feed.causes(source.path))
                number = 0
            self._show(source, found)
            number += 1  # detect.py numbers a video's labels from 1, among the frames that it takes.
            self._writer.add(Shot(source, found, number if source.is_video else None, found.timestamp))
        for source in () if self._stop.signal else pending:
            self._writer.finish(source, *self._feed.causes(source.path))

    def _new_movie(self, first: Shot) -> Movie:
        form = functools.partial(Form.of_file, self._feed.file_of(first.source.path), first.found.size_hw)
        path = self._folder / first.source.picture
        return Movie(path, self._options.video_codec, self._period_of(first.found), is_live=False, form=form)


def _stamp_of(file: str) -> list[int]:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return [status.st_size, status.st_mtime_ns]
    return []
