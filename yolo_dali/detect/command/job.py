"""What the jobs on files and on cameras share: frames go from a `Detector` to a `Writer`, and a summary follows."""

from __future__ import annotations

import collections
import contextlib
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import cv2

from yolo_dali.detect.detector import Detections, Detector
from yolo_dali.detect.feeds import AnySource, Cameras, Screen
from yolo_dali.detect.found import Found
from yolo_dali.detect.progress import Progress
from yolo_dali.detect.results.making import Maker, Shot
from yolo_dali.detect.results.names import Saves
from yolo_dali.detect.results.record import Entry, Status
from yolo_dali.detect.results.writer import Writer
from yolo_dali.detect.stopping import Stop
from yolo_dali.device.card import card_of
from yolo_dali.encode.movie import Movie
from yolo_dali.pipeline.reading import default_budget
from yolo_dali.runtime import switching
from yolo_dali.runtime.printable import printable


class Job:
    """One rank's share of the plan."""

    def __init__(
        self, options: Namespace, detector: Detector, feed: AnySource, folder: Path, sources: list[Entry]
    ) -> None:
        self._options, self._feed, self._folder, self._sources = options, feed, folder, sources
        saves = Saves.of(vars(options))
        self._detections = Detections(feed, detector, originals=saves.pictures or saves.crops or options.view_img)
        self._maker = Maker(options, saves, detector)
        budget_bytes = default_budget(card_of(detector.device)) // 2
        self._writer = Writer(folder, saves, self._maker, self._new_movie, options.video_codec, budget_bytes)

    def run(self, progress: Progress, stop: Stop, earlier_statuses: Mapping[str, int]) -> int:
        """Returns 1 if any source is skipped or damaged, and otherwise 0."""
        writer, ending = self._writer, "It ended with an error. "
        stop.wake = (lambda: None) if isinstance(self._feed, Screen) else self._detections.close
        try:
            with self._detections, contextlib.closing(writer), switching.promptly():
                self._write_all(progress, stop)
            ending = f"It was stopped by {stop.signal.name}. " if stop.signal else ""
        finally:
            statuses = writer.statuses + collections.Counter(earlier_statuses)
            statuses["unfinished"] = len(self._sources) - writer.statuses.total()
            if dropped := sum(self._detections.dropped.values()):
                ending = f"Cameras dropped {dropped} frames. {ending}"
            progress.summarise(writer.frames, writer.boxes, statuses, ending, self._folder)
        return int(bool(statuses["damaged"] or statuses["skipped"]))

    def _write_all(self, progress: Progress, stop: Stop) -> None:
        raise NotImplementedError

    def _new_movie(self, first: Shot) -> Movie:
        raise NotImplementedError

    def _period_of(self, found: Found) -> float:
        """The usual time between two of a source's frames that are taken."""
        return max(self._options.vid_stride / found.fps if found.fps else 0.0, self._options.interval or 0)

    def _finish(self, source: Entry, skipped: str, damaged: str) -> None:
        status: Status = "skipped" if skipped else "damaged" if damaged else "done"
        self._writer.finish(source, status, skipped or damaged)

    def _show(self, found: Found) -> None:
        if self._options.view_img:
            cv2.namedWindow(title := printable(found.path), cv2.WINDOW_NORMAL)
            cv2.imshow(title, self._maker.drawn(found.original.copy(), found))
            if not isinstance(self._feed, Cameras):  # Their loader reads the keys, and ends at `q`.
                cv2.waitKey(1)
