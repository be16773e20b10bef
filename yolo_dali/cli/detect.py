"""`yolo-dali detect`: checks detect.py's flags, loads the model, and starts the job for its kind of source."""

import contextlib
import gc
import os
from argparse import Namespace

from yolo_dali.cli.flags import UNSUPPORTED_SWITCHES
from yolo_dali.detect.command.camera_job import detect_on_cameras
from yolo_dali.detect.command.file_job import detect_in_files
from yolo_dali.detect.command.job import Invocation, Rank
from yolo_dali.detect.detector import Detector
from yolo_dali.detect.feeds import download, is_camera, is_screen
from yolo_dali.detect.terminal import Stop
from yolo_dali.runtime import arguments
from yolo_dali.runtime.logs import log


def execute(options: Namespace) -> int:
    for switch in UNSUPPORTED_SWITCHES:
        if getattr(options, switch[2:]):
            raise ValueError(f"{switch} is not supported; `yolo-dali run detect.py {switch}` has it")
    arguments.fraction("--conf-thres", options.conf_thres or 0)
    arguments.fraction("--iou-thres", options.iou_thres or 0)
    arguments.whole("--max-det", options.max_det or 0, 0)
    arguments.whole("--line-thickness", options.line_thickness, 0)
    arguments.whole("--vid-stride", options.vid_stride)
    if arguments.seconds("--segment", options.segment) < 1:
        raise ValueError(f"--segment must be at least 1 second, got {options.segment:g}")
    arguments.span(options.start, options.end)
    if options.interval is not None and arguments.seconds("--interval", options.interval) and options.vid_stride > 1:
        raise ValueError("give --interval or --vid-stride, not both")
    options.imgsz = options.imgsz and list(arguments.size_flag("--imgsz", options.imgsz))

    stop = Stop()
    with stop.listening(), contextlib.suppress(KeyboardInterrupt):
        status = _detect(options, stop)
    return 128 + stop.signal if stop.signal else status


def _detect(options: Namespace, stop: Stop) -> int:
    """Returns 1 if any source is skipped or damaged, and otherwise 0."""
    rank = Rank()
    gc.disable()  # It would keep scanning the million objects that YOLOv5's imports make.
    try:
        detector = Detector(
            options.weights, options.imgsz, options.conf_thres, options.iou_thres, options.max_det,
            classes=options.classes, agnostic_nms=options.agnostic_nms, augment=options.augment, half=options.half,
            dnn=options.dnn, data=options.data, device=rank.own_device(options.device), yolov5=options.yolov5,
        )  # fmt: skip
    finally:
        gc.freeze()
        gc.enable()
    invocation = Invocation(options, detector, rank, stop)
    _fill_in(options, detector)
    downloaded = download(options.source)
    is_live = not downloaded and is_camera(options.source)
    options.view_img = (options.view_img or is_live) and _has_windows(detector, is_asked_for=options.view_img)
    if is_live or is_screen(options.source):
        return detect_on_cameras(invocation)
    return detect_in_files(invocation, downloaded)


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
        log.warning("No pictures or videos are saved for a .txt list, as in detect.py; add --nosave to hide this")


def _has_windows(detector: Detector, is_asked_for: bool) -> bool:
    # Without a display, the Qt in OpenCV aborts the process, where YOLOv5 expects an exception.
    has_windows = bool(os.environ.get("DISPLAY")) and detector.model.library.check_imshow()
    if is_asked_for and not has_windows:
        log.warning("--view-img is left out, because OpenCV cannot open a window here")
    return has_windows
