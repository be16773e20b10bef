"""Write the labels, crops and pictures of YOLOv5's detect.py, many times as fast. It takes detect.py's flags."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from yolo_dali.detect.command import detect
from yolo_dali.detect.results.movie import DEFAULT_CODEC
from yolo_dali.detect.stopping import Stop
from yolo_dali.runtime import arguments

SWITCHES = {
    "--save-txt": "write a label file for each frame with boxes",
    "--save-conf": "add the scores to the label files",
    "--save-csv": "write predictions.csv",
    "--save-table": "write detections.csv, with each box's file, frame, time, class and corners",
    "--save-crop": "write each box as a picture",
    "--nosave": "write no annotated images or videos",
    "--view-img": "show the results in a window",
    "--agnostic-nms": "let boxes of different classes suppress each other",
    "--augment": "run the model at several scales, frame by frame",
    "--exist-ok": "write into PROJECT/NAME even if it exists, replacing these sources' results",
    "--hide-labels": "draw no captions",
    "--hide-conf": "draw no scores",
    "--half": "run the model in fp16",
    "--dnn": "run an ONNX model with OpenCV",
}
UNSUPPORTED = ("--visualize", "--update")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--yolov5", type=Path, metavar="DIR", help="your YOLOv5 (default: the current folder, or the package)")
    add("--weights", nargs="+", help="a PyTorch or exported model")
    add("--source", help="a file, folder, pattern, .txt list, camera, .streams list, or `screen`")
    add("--data", help="a dataset's YAML, for the class names of an exported model")
    add("--imgsz", "--img", "--img-size", nargs="+", type=int, default=[640], help="one size, or height and width")
    add("--conf-thres", type=float, default=0.25, help="the score that a box must pass")
    add("--iou-thres", type=float, default=0.45, help="the overlap above which a box suppresses another")
    add("--max-det", type=int, default=1000, help="the most boxes in a frame")
    add("--classes", nargs="+", type=int, help="keep only these classes")
    add("--device", default="", help="cpu, or a GPU's number; under torchrun, several such as 0,1")
    add("--vid-stride", type=int, default=1, help="take every n-th frame")
    add("--interval", type=float, metavar="SECONDS", help="take one frame of each such span of a video")
    add("--start", type=float, metavar="SECONDS", help="leave out the frames before this time in each video")
    add("--end", type=float, metavar="SECONDS", help="leave out the frames from this time on")
    add("--video-codec", default=DEFAULT_CODEC, help="FFmpeg's encoder for saved videos (default: %(default)s)")
    add("--resume", nargs="?", const=True, metavar="DIR", help="go on with the run in DIR (default: PROJECT/NAME)")
    add("--save-format", type=int, choices=(0, 1), default=0, help="labels give 0: centre and size, or 1: corners")
    add("--line-thickness", type=int, default=3, help="of the boxes, in pixels")
    add("--project", help="results go to PROJECT/NAME")
    add("--name", default="exp")
    for switch, meaning in SWITCHES.items():
        add(switch, action="store_true", help=meaning)
    for switch in UNSUPPORTED:
        add(switch, action="store_true", help="not supported")


def execute(options: argparse.Namespace) -> int:
    for switch in UNSUPPORTED:
        if getattr(options, switch[2:]):
            raise ValueError(f"{switch} is not supported; `yolo-dali run detect.py {switch}` has it")
    arguments.fraction("--conf-thres", options.conf_thres)
    arguments.fraction("--iou-thres", options.iou_thres)
    arguments.whole("--max-det", options.max_det, 0)
    arguments.whole("--line-thickness", options.line_thickness, 0)
    arguments.whole("--vid-stride", options.vid_stride)
    arguments.span(options.start, options.end)
    if options.interval is not None and arguments.seconds("--interval", options.interval) and options.vid_stride > 1:
        raise ValueError("give --interval or --vid-stride, not both")
    options.imgsz = list(arguments.size_hw("--imgsz", options.imgsz[0] if len(options.imgsz) == 1 else options.imgsz))

    stop = Stop()
    with stop.listening(), contextlib.suppress(KeyboardInterrupt):
        status = detect(options, stop)
    return 128 + stop.signal if stop.signal else status
