"""One run of `yolo-dali detect`: loads the model, takes the folder, and starts the job for its kind of source."""

from __future__ import annotations

import contextlib
import gc
import logging
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from yolo_dali.detect.command.camera_job import CameraJob
from yolo_dali.detect.command.file_job import FileJob, listed_files
from yolo_dali.detect.command.ranks import Rank
from yolo_dali.detect.detector import Detector
from yolo_dali.detect.feeds import Cameras, is_camera, is_screen, open_live
from yolo_dali.detect.progress import Progress, log_with_times
from yolo_dali.detect.results.folder import Folder, new_folder, settings_of
from yolo_dali.detect.results.plan import PlanFile
from yolo_dali.detect.results.record import Entry
from yolo_dali.detect.stopping import Stop
from yolo_dali.detect.web_files import Downloaded, download
from yolo_dali.encode.encoder import require_encoder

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
    _fill_in(options, detector)
    downloaded = download(options.source)
    is_live = not downloaded and is_camera(options.source)
    options.view_img = (options.view_img or is_live) and _has_windows(detector, is_asked_for=options.view_img)
    if is_live or is_screen(options.source):
        if rank.count > 1:
            raise ValueError("torchrun is for files; for cameras, start one command for each GPU")
        with log_with_times():
            return _on_cameras(options, detector, progress, stop)
    if not options.nosave:
        require_encoder(options.video_codec)
    if rank.index:
        return _as_later_rank(options, detector, downloaded, rank, progress, stop)
    return _as_first_rank(options, detector, downloaded, rank, progress, stop)


def _fill_in(options: Namespace, detector: Detector) -> None:
    """Adds the defaults that come with the model, and the flags that follow from others."""
    for name in ("source", "project"):
        setattr(options, name, str(getattr(options, name) or detector.model.library.default(name)))
    options.weights = options.weights or [detector.model.library.default("weights")]
    limits, options.imgsz = detector.thresholds, detector.model.given_size
    options.conf_thres, options.iou_thres, options.max_det = limits.min_score, limits.max_overlap, limits.max_boxes
    options.save_table |= options.save_json
    if options.source.endswith(".txt") and not options.nosave:
        options.nosave = True
        log.warning("No pictures or videos are saved for a .txt list, as in detect.py; --nosave says so outright")


def _as_first_rank(
    options: Namespace, detector: Detector, downloaded: Downloaded | None, rank: Rank, progress: Progress, stop: Stop
) -> int:
    files = listed_files(options.source, downloaded)
    with _taken_folder(options, detector) as folder:
        tasks = [task for task in folder.prepare(files, rank.count) if task.rank == 0]
        rank.tell("folder", folder.path)
        status = FileJob(options, detector, folder.path, tasks, downloaded).run(progress, stop, folder.earlier_statuses)
        # torchrun would end the other ranks at the first status that is not 0.
        if rank.meet(lambda: stop.signal is not None):
            folder.complete()
    return status


def _as_later_rank(
    options: Namespace, detector: Detector, downloaded: Downloaded | None, rank: Rank, progress: Progress, stop: Stop
) -> int:
    with contextlib.closing(PlanFile(folder := rank.hear("folder"), joins=True)) as plan:
        status = FileJob(options, detector, folder, list(plan.tasks_of(rank.index)), downloaded).run(progress, stop, {})
    rank.meet(lambda: stop.signal is not None)
    return status


def _on_cameras(options: Namespace, detector: Detector, progress: Progress, stop: Stop) -> int:
    """The folder is locked first, so that a run that is refused takes no camera's connection."""
    picking = {name: value for name in ("vid_stride", "interval", "start", "end") if (value := getattr(options, name))}
    settings = detector.model.loader_settings() | picking | {"on_error": "skip"}
    with _taken_folder(options, detector) as folder:
        feed = open_live(options.source, buffer=not options.view_img, **settings)  # A window wants the newest frame.
        with feed.loader:
            if isinstance(feed, Cameras):
                feed.require_one()
            if not options.nosave:
                require_encoder(options.video_codec, len(feed.names))
            tasks = folder.prepare([Entry(name, is_video=True, is_camera=True) for name in feed.names])
            status = CameraJob(options, detector, feed, folder.path, [task.entry for task in tasks]).run(
                progress, stop, {}
            )
        folder.complete()
    return status


@contextlib.contextmanager
def _taken_folder(options: Namespace, detector: Detector) -> Iterator[Folder]:
    """A run that ends before it has written anything leaves no folder that it has made."""
    path = Path(options.resume if isinstance(options.resume, str) else Path(options.project, options.name))
    missing = [each for each in (path, *path.parents) if not each.exists()]
    if not (options.exist_ok or options.resume):
        wished, path = path, new_folder(lambda: detector.model.library.increment_path(path))
        missing = missing if path == wished else [path]
    folder = Folder(path, settings_of(options, detector.device.type), bool(options.resume), detector.names)
    try:
        yield folder
    finally:
        folder.plan_file.close()
        with contextlib.suppress(OSError):
            for each in missing:
                each.rmdir()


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
    has_windows = detector.model.library.check_imshow()
    if is_asked_for and not has_windows:
        log.warning("--view-img is left out, because OpenCV cannot open a window here")
    return has_windows
