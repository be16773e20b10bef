"""What the jobs on files and on cameras share: frames go from a `Detector` to a `Writer`, and a summary follows."""

import collections
import contextlib
import functools
import os
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import psutil
import torch

from yolo_dali.detect.detector import Detections, Detector
from yolo_dali.detect.feeds import AnyFeed, CameraFeed, ScreenFeed
from yolo_dali.detect.found import Found
from yolo_dali.detect.results.folder import Folder, settings_of
from yolo_dali.detect.results.record import Entry
from yolo_dali.detect.results.writer import Shot, Writer
from yolo_dali.detect.terminal import Stop, progress_bar
from yolo_dali.encode.movie import Movie
from yolo_dali.runtime import arguments
from yolo_dali.runtime.logs import printable
from yolo_dali.runtime.threads import promptly

POLL_SECONDS = 0.1


class Rank:
    """This process's place among those that torchrun has started."""

    def __init__(self) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.index = int(os.environ.get("RANK", 0)) if self.count > 1 else 0

    def own_device(self, asked: str) -> torch.device | str:
        """Picks this rank's GPU by its local number, from a list such as "0,1", or else from all GPUs."""
        device = arguments.device(asked)
        if self.count > 1 and device.type == "cuda":
            all_gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
            gpus = asked.split(",") if asked.strip("cuda: ") else all_gpus
            device = arguments.device(gpus[int(os.environ.get("LOCAL_RANK", 0)) % len(gpus)])
        if device.index:
            torch.cuda.set_device(device)
        return device if device.type == "cuda" else asked  # `Detector` warns if the CPU was not asked for.

    def tell(self, subject: str, path: Path) -> None:
        """Passes a path from the first rank to the others, which wait for it in `hear`."""
        if self.count > 1:
            self._store.set(subject, os.fsencode(path))

    def hear(self, subject: str) -> Path:
        return Path(os.fsdecode(self._store.get(subject)))

    def meet(self, stop: Stop) -> bool:
        """Waits until all ranks have come here, and returns False if a signal comes first."""
        # The first rank may be the store's server, so it also waits until the others have left.
        for subject, must_wait in (("here", True), ("left", self.index == 0)):
            count = self._store.add(subject, 1) if self.count > 1 and not stop.signal else self.count
            while must_wait and count < self.count and not stop.signal:
                time.sleep(POLL_SECONDS)
                count = self._store.add(subject, 0)
        return not stop.signal

    @functools.cached_property
    def _store(self) -> Any:
        """The store is kept to the end, since the first rank may be its server."""
        from torch.distributed import PrefixStore, rendezvous  # type: ignore[attr-defined, unused-ignore]

        prefix = f"yolo_dali/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        return PrefixStore(prefix, next(rendezvous("env://"))[0])


@dataclass
class Invocation:
    """One rank's run of the command, once its model is loaded. The start-up ends at `ready_at`."""

    options: Namespace
    detector: Detector
    rank: Rank
    stop: Stop
    ready_at: float = field(default_factory=time.time)

    def loader_settings(self) -> dict[str, Any]:
        options = self.options
        picking = {"vid_stride": options.vid_stride, "interval": options.interval}
        picking |= {"start": options.start or None, "end": options.end}
        given = {name: value for name, value in picking.items() if value is not None}
        return self.detector.model.loader_settings() | given | {"on_error": "skip"}

    @contextlib.contextmanager
    def taken_folder(self) -> Iterator[Folder]:
        """Makes and locks the results folder. The folders that it has made are removed again if they stay empty."""
        options, detector = self.options, self.detector
        path = wished = Path(options.resume if isinstance(options.resume, str) else Path(options.project, options.name))
        missing = [each for each in (path, *path.parents) if not each.exists()]
        while not (options.exist_ok or options.resume):
            path = detector.model.library.increment_path(wished)
            try:
                path.mkdir(parents=True)
                break
            except FileExistsError as error:  # Another run may take exp2 at the same moment.
                if not path.exists():
                    raise FileNotFoundError(f"{error.filename} is not a folder, nor a link to one") from None
        folder = Folder(path, settings_of(options, detector.device.type), bool(options.resume), detector.names)
        try:
            yield folder
        finally:
            folder.plan_file.close()
            with contextlib.suppress(OSError):
                for each in missing if path == wished else [path]:
                    each.rmdir()


class DetectionJob:
    """Detects in one rank's share of the plan, and writes the results."""

    def __init__(self, invocation: Invocation, feed: AnyFeed, folder: Path, sources: list[Entry]) -> None:
        self._invocation, self._options, self._stop = invocation, invocation.options, invocation.stop
        self._feed, self._folder, self._sources = feed, folder, sources
        self._writer = Writer(folder, self._options, invocation.detector, self._new_movie)
        self._detections = Detections(feed, invocation.detector, self._writer.needs_originals or self._options.view_img)
        self._bar_closing = contextlib.ExitStack()

    def run(self, earlier_statuses: Iterable[str] = ()) -> int:
        """Returns 1 if any source is skipped or damaged, here or in the run that is resumed, and otherwise 0."""
        stop, ending = self._stop, "It ended with an error. "
        stop.wake = (lambda: None) if isinstance(self._feed, ScreenFeed) else self._detections.close
        try:
            with self._detections, contextlib.closing(self._writer), promptly():
                self._write_all()
            ending = f"It was stopped by {stop.signal.name}. " if stop.signal else ""
        finally:
            statuses = self._writer.statuses + collections.Counter(earlier_statuses)
            with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
                self._bar_closing.close()
                print(self._summary(statuses, ending), flush=True)
        return int(bool(statuses["damaged"] or statuses["skipped"]))

    def _write_all(self) -> None:
        raise NotImplementedError

    def _new_movie(self, first: Shot) -> Movie:
        raise NotImplementedError

    def _period_of(self, found: Found) -> float:
        """Returns the usual time between two of a source's frames that are taken."""
        return max(self._options.vid_stride / found.fps if found.fps else 0.0, self._options.interval or 0)

    def _open_bar(self, total: int | None, is_hidden: bool) -> None:
        self._bar = self._bar_closing.enter_context(progress_bar(total=total, unit=" frames", disable=is_hidden))

    def _show(self, source: Entry, found: Found) -> None:
        """Counts the frame on the progress bar, and shows it in a window if that was asked for."""
        options = self._options
        with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
            self._bar.postfix = source.name if source.name.isprintable() else printable(source.name)
            self._bar.update()
        if options.view_img:
            cv2.namedWindow(title := printable(found.path), cv2.WINDOW_NORMAL)
            cv2.imshow(title, found.plot(options.line_thickness, options.hide_labels, options.hide_conf))
            if not isinstance(self._feed, CameraFeed):  # The cameras' loader reads the keys itself, and ends at `q`.
                cv2.waitKey(1)

    def _summary(self, statuses: collections.Counter[str], ending: str) -> str:
        writer, rank, ready_at = self._writer, self._invocation.rank, self._invocation.ready_at
        seconds, start_up = time.time() - ready_at, ready_at - psutil.Process().create_time()
        prefix = f"Rank {rank.index}: " if rank.count > 1 else ""
        counts = ", ".join(f"{statuses[status]} {status}" for status in ("done", "damaged", "skipped"))
        if unfinished := len(self._sources) - writer.statuses.total():
            counts += f", {unfinished} unfinished"
        if dropped := sum(self._detections.dropped.values()):
            ending = f"Cameras dropped {dropped} frames. {ending}"
        return (
            f"{prefix}{writer.frames} frames and {writer.boxes} boxes in {seconds:.2f} s, "
            f"at {writer.frames / seconds:.1f} frames/s, after a start-up of {start_up:.1f} s. "
            f"Sources: {counts}. {ending}Results are in {printable(str(self._folder))}"
        )
