"""`yolo-dali triton`: checks the settings, and writes the model."""

import argparse
import re
from pathlib import Path

from yolo_dali.cli.flags import MAX_FRAMES, MAX_FRAMES_OF_BOXES
from yolo_dali.detect.model import is_ultralytics
from yolo_dali.detect.yolov5 import find
from yolo_dali.runtime import arguments
from yolo_dali.runtime.logs import printable
from yolo_dali.triton import repository

MAX_REPLY_BYTES = 2**31 - 2**20  # gRPC can carry no more.
USUAL_REPLY_BYTES = 20_000_000  # Docker gives 64 MiB of shared memory, and an ensemble holds a reply there twice.


def execute(options: argparse.Namespace) -> int:
    if not re.fullmatch(r"\w[\w.-]*", options.name, re.ASCII):
        raise ValueError(f"--name is part of a URL, so it takes letters, digits, `_`, `.` and `-`; got {options.name}")
    if options.root is not None and not (options.root and Path(options.root).is_dir()):
        raise ValueError(f"--root: {options.root!r} is not a folder")
    if options.weights and not options.weights.exists():
        raise ValueError(f"--weights: {options.weights} does not exist")
    height, width = arguments.size_flag("--img-size", options.img_size)
    usual, most = MAX_FRAMES_OF_BOXES, 2**16
    if not options.weights:
        usual = min(max(USUAL_REPLY_BYTES // (3 * height * width), 1), MAX_FRAMES)
        most = MAX_REPLY_BYTES // (3 * height * width)
    yolov5 = find(options.yolov5) if options.weights and not is_ultralytics(options.weights) else None
    max_frames = min(usual, most) if options.max_frames is None else options.max_frames
    settings = repository.Settings(
        [height, width],
        arguments.whole("--max-frames", max_frames, 1, most),
        arguments.whole("--stride", options.stride),
        options.auto,
        _absolute(options.root),
        _absolute(options.weights),
        _absolute(yolov5 if options.yolov5 or yolov5 == Path() else None),  # The server finds its own package.
        options.conf_thres and arguments.fraction("--conf-thres", options.conf_thres),
        options.iou_thres and arguments.fraction("--iou-thres", options.iou_thres),
        options.half,
    )
    repository.write(folder := options.repository / options.name, settings)
    takes = "bytes, and paths under the root" if options.root else "only bytes, as there is no --root"
    print(f"Wrote {printable(str(folder))}. It takes {takes}. A reply has up to {settings.max_frames} frames.")
    return 0


def _absolute(path: str | Path | None) -> str:
    return "" if path is None else str(Path(path).absolute())
