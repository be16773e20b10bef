"""Write what YOLOv5's detect.py writes, byte for byte, many times as fast. The flags are detect.py's."""

from __future__ import annotations

import argparse
import signal
from pathlib import Path

from yolo_dali import arguments
from yolo_dali.detect.command import detect

SWITCHES = {
    "--save-txt": "write a label file for each frame with boxes",
    "--save-conf": "add the scores to the label files",
    "--save-csv": "write predictions.csv",
    "--save-crop": "write each box as a picture",
    "--nosave": "write no annotated images or videos",
    "--view-img": "show the results in a window",
    "--agnostic-nms": "let boxes of different classes suppress each other",
    "--augment": "run the model at several scales, frame by frame",
    "--exist-ok": "write into PROJECT/NAME even if it exists",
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
    for switch, value in (("--conf-thres", options.conf_thres), ("--iou-thres", options.iou_thres)):
        if not 0 <= value <= 1:
            raise ValueError(f"{switch} must be from 0 to 1, got {value}")
    arguments.whole("--max-det", options.max_det, 0)
    arguments.whole("--line-thickness", options.line_thickness, 0)
    arguments.whole("--vid-stride", options.vid_stride)
    options.imgsz = list(arguments.size_hw("--imgsz", options.imgsz[0] if len(options.imgsz) == 1 else options.imgsz))

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # That is how torchrun and Docker stop us.
    try:
        detect(options)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
