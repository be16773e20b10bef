"""One run of `yolo-dali detect`: a `Detector`, and the folder that its results go to."""

from __future__ import annotations

import collections
import contextlib
import gc
import logging
import math
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import cv2

from yolo_dali.detect import yolov5 as installed
from yolo_dali.detect.detector import Detections, Detector, Found
from yolo_dali.detect.feeds import Cameras, Files, Screen, is_camera
from yolo_dali.detect.progress import Progress
from yolo_dali.detect.ranks import Rank
from yolo_dali.detect.results import folder as folders
from yolo_dali.detect.results import movie, names
from yolo_dali.detect.results.making import Maker, Shot
from yolo_dali.detect.results.names import Saves, Source
from yolo_dali.detect.results.pace import Pace
from yolo_dali.detect.results.record import Entry, Record, Status
from yolo_dali.detect.results.tables import tables_of
from yolo_dali.detect.results.writer import Writer
from yolo_dali.detect.stopping import Stop
from yolo_dali.device.card import card_of
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime import switching
from yolo_dali.runtime.printable import printable

MAX_VIDEOS_COUNTED = 100  # Each is opened for the progress bar, before the first frame.

log = logging.getLogger("yolo_dali")


def detect(options: Namespace, stop: Stop) -> int:
    """Returns 1 if any source is skipped or damaged, and otherwise 0."""
    rank = Rank()
    with _collector_resting():
        detector = Detector(
            options.weights, options.imgsz, options.conf_thres, options.iou_thres, options.max_det,
            classes=options.classes, agnostic_nms=options.agnostic_nms, augment=options.augment, half=options.half,
            dnn=options.dnn, data=options.data, device=rank.own_device(options.device), yolov5=options.yolov5,
        )  # fmt: skip
    progress = Progress(rank)
    for name in ("source", "project"):
        setattr(options, name, str(getattr(options, name) or installed.default(detector.model.yolov5, name)))
    options.nosave |= options.source.endswith(".txt")
    saves = Saves(not options.nosave, options.save_txt, options.save_crop, options.save_csv, options.save_table)
    if saves.pictures:
        movie.require_encoder(options.video_codec)
    picking = {name: getattr(options, name) for name in ("vid_stride", "interval", "start", "end")}
    is_live = is_camera(options.source)
    options.view_img = (options.view_img or is_live) and _has_windows(detector, is_asked_for=options.view_img)
    originals = saves.pictures or saves.crops or options.view_img
    buffer = not options.view_img  # A window wants the newest frame, and the disk every one.
    with detector(options.source, originals=originals, on_error="skip", buffer=buffer, **picking) as detections:
        return Run(options, saves, detector, detections, rank).complete(progress, stop)


@contextlib.contextmanager
def _collector_resting() -> Iterator[None]:
    """YOLOv5's imports make a million objects that stay. The collector would look through them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _has_windows(detector: Detector, is_asked_for: bool) -> bool:
    has_windows = detector.model.yolov5.check_imshow()
    if is_asked_for and not has_windows:
        log.warning("--view-img is left out, because OpenCV cannot open a window here")
    return has_windows


class Run:
    def __init__(
        self, options: Namespace, saves: Saves, detector: Detector, detections: Detections, rank: Rank
    ) -> None:
        self._options, self._saves, self._detections, self._rank = options, saves, detections, rank
        self._feed = feed = detections.feed
        self._is_live = not isinstance(feed, Files)
        if self._is_live and (rank.count > 1 or options.resume):
            raise ValueError("torchrun and --resume are for files; for cameras, start one command for each card")
        if isinstance(feed, Cameras):
            feed.require_one()
            if saves.pictures:
                movie.require_encoder(options.video_codec, len(feed.names))
        are_videos = feed.loader.video_flag if isinstance(feed, Files) else [True] * len(feed.names)
        kinds = dict(zip(feed.names, are_videos, strict=True))  # A list may name a file twice.
        self._files = {Source(feed.shown(name), is_video): name for name, is_video in kinds.items()}

        self._folder = rank.agreed("folder", lambda: self._prepared_folder(detector))
        self._record = Record(self._folder)
        if rank.index:
            names.plan(list(self._files), saves, self._record.entries)
        share = names.shares(list(self._files), rank.count, saves)[rank.index]
        self._pending = deque(folders.unfinished({source: self._files[source] for source in share}, self._record))
        self._stamps = {source: folders.stamp_of(self._files[source]) for source in self._pending}
        if isinstance(feed, Files):
            feed.loader.keep(self._files[source] for source in self._pending)

        self._counts = collections.Counter[Source]()
        self._paces: dict[Source, Pace] = {}
        self._maker = Maker(options, saves, detector.model)
        budget_bytes = default_budget(card_of(detector.device)) // 2
        self._writer = Writer(self._folder, saves, self._maker, self._record, self._new_movie, budget_bytes)
        self._writer.statuses.update(self._record.finished[s.path].status for s in share if s not in self._stamps)
        self._share_size = len(share)

    def complete(self, progress: Progress, stop: Stop) -> int:
        feed, writer, ending = self._feed, self._writer, "It ended with an error. "
        is_countable = isinstance(feed, Files) and sum(feed.loader.video_flag) <= MAX_VIDEOS_COUNTED
        progress.show(feed.loader.total_frames if isinstance(feed, Files) and is_countable else None)
        stop.wake = (lambda: None) if isinstance(feed, Screen) else self._detections.close
        try:
            with contextlib.closing(writer), switching.promptly():
                self._write_all(progress, stop)
            ending = f"It was stopped by {stop.signal.name}. " if stop.signal else ""
        finally:
            writer.statuses["unfinished"] = self._share_size - writer.statuses.total()
            progress.summarise(writer.frames, writer.boxes, writer.statuses, ending, self._folder)
        # torchrun would end the other ranks at the first status that is not 0.
        is_whole = self._rank.meet(lambda: stop.signal is not None)
        if is_whole and self._rank.index == 0 and (self._rank.count > 1 or self._options.resume):
            for table in tables_of(self._saves):
                table.tidy(self._folder, list(self._files))
        return int(bool(writer.statuses["damaged"] or writer.statuses["skipped"]))

    def _write_all(self, progress: Progress, stop: Stop) -> None:
        by_path = {source.path: source for source in self._pending}
        for found in self._detections:
            if stop.signal:
                break
            source = by_path[found.path]
            while not self._is_live and self._pending[0] is not source:
                self._finish_next()
            if self._options.view_img:
                self._show(source, found)
            self._writer.add(self._shot(source, found))
            if self._is_live:
                self._writer.flush()
            progress.count(source)
        while self._pending and (self._is_live or not stop.signal):
            self._finish_next()

    def _shot(self, source: Source, found: Found) -> Shot:
        """detect.py numbers a camera's labels from 0, and the others from 1."""
        self._counts[source] += 1
        if not isinstance(self._feed, Cameras):
            return Shot(source, found, self._counts[source] if source.is_video else None, found.timestamp)
        if source not in self._paces:
            self._paces[source] = Pace(math.isfinite(self._feed.loader.frames[self._feed.names.index(found.path)]))
        return Shot(source, found, self._counts[source] - 1, self._paces[source].seconds_of(found))

    def _finish_next(self) -> None:
        source = self._pending.popleft()
        skipped, damaged = self._feed.cause(self._files[source])
        status: Status = "skipped" if skipped else "damaged" if damaged else "done"
        stem, earlier = "" if source.stem == source.own_stem else source.stem, self._record.entries.get(source.path)
        entry = Entry(
            source.path, status, self._counts.pop(source, 0), source.is_video, skipped or damaged, self._stamps[source],
            source.folder, stem, earlier.crops if earlier else {},
        )  # fmt: skip
        self._writer.finish(source, entry)

    def _prepared_folder(self, detector: Detector) -> Path:
        options = self._options
        wished = Path(options.resume if isinstance(options.resume, str) else Path(options.project, options.name))
        folder = detector.model.yolov5.increment_path(wished, options.exist_ok or bool(options.resume))
        settings = folders.settings_of(options, detector.device.type)
        folders.prepare(folder, self._files, self._saves, settings, bool(options.resume), detector.names.values())
        return folder

    def _new_movie(self, path: Path, first: Shot) -> movie.Movie:
        period = self._options.vid_stride / first.found.fps if first.found.fps else 0.0
        return movie.Movie(path, self._options.video_codec, max(period, self._options.interval or 0), self._is_live)

    def _show(self, source: Source, found: Found) -> None:
        cv2.namedWindow(title := printable(source.path), cv2.WINDOW_NORMAL)
        cv2.imshow(title, self._maker.drawn(found.original.copy(), found))
        if not isinstance(self._feed, Cameras):  # Their loader reads the keys, and ends at `q`.
            cv2.waitKey(1)
